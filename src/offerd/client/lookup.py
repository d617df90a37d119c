"""Finding a task, an agent or a framework by what a person types: its ID, its name, or the start of either."""

from collections.abc import Sequence

from offerd.client.operator import Operator
from offerd.client.records import AgentRecord, FrameworkRecord, TaskDetail, TaskRecord
from offerd.model.errors import AmbiguousError, InvalidError, NotFoundError

MAX_SHOWN = 10
MAX_RUNS = 200  # Of one task's ID, that are looked through.


async def find_task(operator: Operator, text: str, framework_id: str = "") -> TaskRecord:
    """One that is live is meant rather than any that have ended. Of the tasks that have had one ID, the last counts."""
    page = await operator.tasks(match=_given(text, "task"), framework=framework_id, limit=MAX_RUNS)
    if not page:
        raise NotFoundError(
            f"The master knows no task whose ID or name starts with {text!r}. 'offerd ps --all' lists the tasks."
        )
    distinct: dict[tuple[str, str], TaskRecord] = {}
    for task in [it for it in page if not it.ended] or page:
        distinct.setdefault((task.framework_id, task.id), task)
    if len(distinct) == 1:
        return distinct.popitem()[1]
    is_one_id = len({task_id for _, task_id in distinct}) == 1
    rows = [(it.id, it.name, it.state, it.framework_name, it.framework_id) for it in distinct.values()]
    count = page.total if len(distinct) == len(page) else len(distinct)
    raise _ambiguous(text, count, "tasks", "Choose a --framework" if is_one_id else "Give more of the ID", rows)


async def locate_task(operator: Operator, text: str, framework: str | None = None) -> TaskDetail:
    """With all its details. Its framework too is named as a person would."""
    task = await find_task(operator, text, (await find_framework(operator, framework)).id if framework else "")
    return await operator.task(task.framework_id, task.id)


async def find_agent(operator: Operator, text: str) -> AgentRecord:
    page = await operator.agents(match=_given(text, "agent"), limit=MAX_SHOWN)
    if not page:
        raise NotFoundError(f"No agent's hostname or ID starts with {text!r}. 'offerd agents' lists them.")
    if page.total > 1:
        rows = [(it.hostname, it.state, it.id) for it in page]
        raise _ambiguous(text, page.total, "agents", "Give more of the hostname, or the ID", rows)
    return page[0]


async def find_framework(operator: Operator, text: str) -> FrameworkRecord:
    """One that is live is meant rather than any that have completed."""
    page = await operator.frameworks(match=_given(text, "framework"), limit=MAX_SHOWN)
    if not page:
        raise NotFoundError(f"No framework's name or ID starts with {text!r}. 'offerd frameworks --all' lists them.")
    meant = [it for it in page if it.state != "completed"] or page.items
    if len(meant) > 1:
        count = page.total if len(meant) == len(page) else len(meant)
        raise _ambiguous(text, count, "frameworks", "Give its ID", [(it.name, it.state, it.id) for it in meant])
    return meant[0]


def _given(text: str, kind: str) -> str:
    """An unset variable in a script must not stand for the only one that there is."""
    if not text:
        raise InvalidError(f"The name of the {kind} is empty.")
    return text


def _ambiguous(text: str, count: int, kinds: str, remedy: str, rows: Sequence[Sequence[str]]) -> AmbiguousError:
    return AmbiguousError(f"{text!r} matches {count:,} {kinds}. {remedy}.", rows[:MAX_SHOWN], count)
