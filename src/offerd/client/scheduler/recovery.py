"""What a scheduler needs to take the place of an earlier one: the framework's ID, and its tasks."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from offerd.client.jobs.placement import Agent
from offerd.client.jobs.task import Slot, Task, job_and_index, sandbox_path
from offerd.client.operator.operator import Operator
from offerd.model.errors import InvalidError
from offerd.model.listings.records import LIVE_STATES
from offerd.model.resources.ranges import Ranges
from offerd.store.replacing import refuse_special_file

_FRAMEWORK_ID = re.compile(r"[!-.0-~]{0,255}")


def read_id(file: Path) -> str:
    """The framework's ID, or an empty string if the file does not exist yet."""
    try:
        text = file.read_text("utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise InvalidError(f"Cannot read the framework's ID from {file}: {error.strerror}.") from None
    if not _FRAMEWORK_ID.fullmatch(text):
        raise InvalidError(f"{file} does not hold a framework's ID in UTF-8. Name another file, or delete this one.")
    return text


def write_id(file: Path, framework_id: str) -> None:
    draft = file.with_name(f".offerd-{os.urandom(8).hex()}")
    try:
        refuse_special_file(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("x") as output:
            print(framework_id, file=output, flush=True)
            os.fsync(output.fileno())
        draft.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InvalidError(f"Cannot keep the framework's ID in {file}: {error.strerror}.") from None


def forget_id(file: Path, framework_id: str) -> None:
    """Remove the file, unless it holds another framework's ID by now."""
    with contextlib.suppress(InvalidError):
        if read_id(file) == framework_id:
            file.unlink(missing_ok=True)


async def find_tasks(operator: Operator, framework_id: str) -> list[tuple[str, Task]]:
    """The framework's live tasks, each with its job's ID. Reconciliation would give no ports, labels or host."""
    frameworks = (await operator.get("/master/frameworks", framework_id=framework_id))["frameworks"]
    listed = [task for framework in frameworks if framework["id"] == framework_id for task in framework["tasks"]]
    if not listed:
        return []
    from offerd.wire.proto.master_pb2 import Call  # Only a scheduler that has a predecessor needs the operator API.

    scheme, response = (await operator.leader.url()).scheme, await operator.call(Call(type=Call.GET_AGENTS))
    agents = {it.agent_info.id.value: Agent.listed(it, scheme) for it in response.get_agents.agents}
    return [_task(task, agents[task["slave_id"]]) for task in listed if task["slave_id"] in agents]


def _task(listed: dict[str, Any], agent: Agent) -> tuple[str, Task]:
    task_id, executor_id = listed["id"], listed["executor_id"] or None
    job_id, index = job_and_index(task_id) or (task_id, 0)
    spans = re.findall(r"(\d+)-(\d+)", listed["resources"].get("ports", ""))
    return job_id, Task(
        task_id,
        Slot(index, agent, tuple(Ranges.of((int(first), int(last)) for first, last in spans))),
        sandbox_path(listed["framework_id"], task_id, executor_id),
        # An end that is listed here has not been acknowledged, so its update is still to come.
        state=listed["state"] if listed["state"] in LIVE_STATES else "TASK_RUNNING",
        name=listed["name"],
        labels={label["key"]: label.get("value", "") for label in listed.get("labels", ())},
        executor_id=executor_id,
        healthy=listed["statuses"][-1].get("healthy") if listed["statuses"] else None,
    )
