"""Finding a task, an agent or a framework by what a person types: its ID, its name, or the start of either."""

import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import inf
from typing import TypeVar

from offerd.client.operator.listings import Listings
from offerd.client.records import Page
from offerd.model.errors import AmbiguousError, InvalidError, NotFoundError
from offerd.model.listings.records import AgentRecord, FrameworkRecord, TaskDetail, TaskRecord

R = TypeVar("R", AgentRecord, FrameworkRecord)

MAX_SHOWN = 10
MAX_RUNS = 200  # How many matching tasks are looked through. Many may have had the same ID.

# A master gives out IDs that all start with its own. What sets them apart is the end: `S12` or `0012`.
_SHORT_ID = re.compile(r"S[0-9]+|[0-9]{4,}")


def short_id(whole: str) -> str:
    """The end of an agent's or a framework's ID, if a master gave it out, or else the whole ID."""
    end = whole.rpartition("-")[2]
    return end if _SHORT_ID.fullmatch(end) else whole


async def find_task(operator: Listings, text: str, framework_id: str = "") -> TaskRecord:
    """The one task that `text` names. A live task wins over ended ones, and the latest over others with its ID."""
    page = await operator.tasks(match=_given(text, "task"), framework=framework_id, limit=MAX_RUNS)
    if not page:
        dropped = f" It has dropped {page.dropped:,} ended tasks; it keeps failed ones longest." * bool(page.dropped)
        raise NotFoundError(f"The master knows no task {text!r}.{dropped} 'offerd ps --all' lists the tasks.")
    distinct: dict[tuple[str, str], TaskRecord] = {}
    for task in [it for it in page if not it.ended] or page:
        distinct.setdefault((task.framework_id, task.id), task)
    if len(distinct) == 1:
        return distinct.popitem()[1]
    is_one_id = len({task_id for _, task_id in distinct}) == 1
    rows = [
        (it.id, it.name, it.state.removeprefix("TASK_").lower(), f"on {it.hostname or it.agent_id}")
        + (f"of {it.framework_name} ({it.framework_id})",) * is_one_id
        for it in distinct.values()
    ]
    count = page.total if len(distinct) == len(page) else len(distinct)
    raise _ambiguous(text, count, "tasks", "Choose a --framework" if is_one_id else "Give more of the ID", rows)


async def locate_task(operator: Listings, text: str, framework: str | None = None) -> TaskDetail:
    """Find a task with all its details. `framework`, too, may be an ID, a name, or the start of either."""
    task = await find_task(operator, text, (await find_framework(operator, framework)).id if framework else "")
    return await operator.task(task.framework_id, task.id)


async def find_agent(operator: Listings, text: str, *, or_departed: bool = False, or_lost: bool = False) -> AgentRecord:
    """The one agent that `text` names.

    An agent wins over an unreachable one with its hostname, unless either may be meant, which `or_lost` says. With
    `or_departed`, a name that no agent in the cluster has may be that of one that has left it.
    """
    page = await _matches(operator.agents, _given(text, "agent"), lambda it: it.hostname)
    if not page:
        page = await _matches(partial(operator.agents, left_within=inf), text, lambda it: it.hostname)
        if not page:
            raise NotFoundError(f"No agent's hostname or ID starts with {text!r}. 'offerd agents' lists them.")
        if not or_departed:
            raise NotFoundError(f"Agent {page[0].hostname or page[0].id} has left the cluster: it is {page[0].state}.")
    reachable = [it for it in page if it.state != "unreachable"]
    if not or_lost and len(reachable) == 1 and page.total == len(page) and len({it.hostname for it in page}) == 1:
        return reachable[0]
    if page.total > 1:
        rows = [(it.hostname, it.state, it.id) for it in page]
        raise _ambiguous(text, page.total, "agents", "Give more of the hostname, or the ID", rows)
    return page[0]


async def find_framework(operator: Listings, text: str) -> FrameworkRecord:
    """The one framework that `text` names. A live framework wins over completed ones."""
    page = await _matches(operator.frameworks, _given(text, "framework"), lambda it: it.name)
    if not page:
        raise NotFoundError(f"No framework's name or ID starts with {text!r}. 'offerd frameworks --all' lists them.")
    meant = [it for it in page if it.state != "completed"] or page.items
    if len(meant) > 1:
        count = page.total if len(meant) == len(page) else len(meant)
        rows = [(it.id, it.name, it.state, ",".join(it.roles)) for it in meant]
        raise _ambiguous(text, count, "frameworks", "Give the ID, or the number that ends it", rows)
    return meant[0]


async def _matches(listing: Callable[..., Awaitable[Page[R]]], text: str, name_of: Callable[[R], str]) -> Page[R]:
    """The best matches. A short ID ranks below a whole ID or name, and above the start of one."""
    page = await listing(match=text, limit=MAX_SHOWN)
    if _SHORT_ID.fullmatch(text) and not any(text in (it.id, name_of(it)) for it in page):
        meant = [it for it in await listing(search=f"-{text}") if short_id(it.id) == text]
        return Page(meant, len(meant)) if meant else page
    return page


def _given(text: str, kind: str) -> str:
    """Refuse an empty name, as from a script's unset variable, which would match everything."""
    if not text:
        raise InvalidError(f"The name of the {kind} is empty.")
    return text


def _ambiguous(text: str, count: int, kinds: str, remedy: str, rows: Sequence[Sequence[str]]) -> AmbiguousError:
    return AmbiguousError(f"{text!r} matches {count:,} {kinds}. {remedy}.", rows[:MAX_SHOWN], count)
