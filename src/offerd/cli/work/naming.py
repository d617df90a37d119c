"""What a name stands for in the commands that take a job, a service or a task."""

from offerd.cli.work.jobs.common import find_work, title
from offerd.client.operator.operator import Operator
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import ForbiddenError, NotFoundError, UnsupportedError
from offerd.model.listings.jobs import FRAMEWORK_PREFIX, JobRecord, ServiceRecord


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


def check_index(work: JobRecord | ServiceRecord, index: int | None) -> None:
    if isinstance(work, JobRecord) and work.settings and (index or 0) >= (count := work.settings.get("count", 1)):
        raise NotFoundError(f"{title(work)} has no task {index}: its indexes go from 0 to {count - 1}.")


async def _names_a_plain_task(operator: Operator, text: str) -> bool:
    """Whether this is the whole ID of a task, or the name of another framework's. A number is first a job's ID."""
    tasks = () if text.isdigit() else await operator.tasks(match=text, limit=1)
    return any(text == it.id or (text == it.name and not it.framework_id.startswith(FRAMEWORK_PREFIX)) for it in tasks)
