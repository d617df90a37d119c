"""What a name stands for in the commands that take a job, a service or a task."""

import re
from contextlib import aclosing

from offerd.cli.work.jobs.common import find_work, title
from offerd.client.operator.operator import Operator
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import ConflictError, ForbiddenError, NotFoundError, UnsupportedError
from offerd.model.listings.jobs import FRAMEWORK_PREFIX, JobRecord, ServiceRecord


def split_index(text: str) -> tuple[str, int | None]:
    """The name and the index of `NAME[:INDEX]`."""
    return (parts[1], int(parts[2])) if (parts := re.fullmatch(r"(.+):([0-9]{1,9})", text)) else (text, None)


async def find_named_work(
    client: JobsClient, text: str, name: str, framework: str | None
) -> JobRecord | ServiceRecord | None:
    """The job or the service called `name`, which is `text` without an index, or None if `text` names a task."""
    if framework or await _names_a_plain_task(client, text):
        return None
    try:
        return await find_work(client, name)
    except (NotFoundError, UnsupportedError, ForbiddenError) as error:
        if isinstance(error, UnsupportedError) or await client.tasks(match=text, limit=1):
            return None
        raise NotFoundError(
            f"The master knows no task, job or service {text!r}. "
            "'offerd ps --all', 'offerd jobs' and 'offerd services' list them."
        ) from None


async def task_meant(client: JobsClient, text: str, framework: str | None) -> tuple[str, str | None]:
    """The task's and the framework's ID for `JOB:INDEX` or `SERVICE:INDEX`. Any other names are returned as given."""
    name, index = split_index(text)
    if framework or (index is None and not text.isdigit()):
        return text, framework
    if not (work := await find_named_work(client, text, name, None)):
        return text, framework
    if index is None:
        raise ConflictError(f"{title(work)} is not a task. Name one, as in {text}:0, or use 'offerd cancel {text}'.")
    check_index(work, index)
    async with aclosing(client.attempts(work, index=index)) as attempts:
        if (latest := await anext(attempts, None)) is None:
            raise NotFoundError(f"{title(work)} has not started a task {index}. 'offerd why {name}' says why.")
    return latest.task_id, latest.framework_id


def check_index(work: JobRecord | ServiceRecord, index: int | None) -> None:
    if isinstance(work, JobRecord) and work.settings and (index or 0) >= (count := work.settings.get("count", 1)):
        raise NotFoundError(f"{title(work)} has no task {index}: its indexes go from 0 to {count - 1}.")


async def _names_a_plain_task(operator: Operator, text: str) -> bool:
    """Whether this is the whole ID of a task, or the name of another framework's. A number is first a job's ID."""
    tasks = () if text.isdigit() else await operator.tasks(match=text, limit=1)
    return any(text == it.id or (text == it.name and not it.framework_id.startswith(FRAMEWORK_PREFIX)) for it in tasks)
