"""Takes the state at one moment, for a reader that needs many turns of the event loop to go through it.

Tasks and agents each keep an immutable listing, so taking a snapshot copies references and little more. What a reader
renders from a listing serves every later reader, until that task or agent changes.
"""

from collections.abc import Generator, Iterable
from contextlib import closing
from operator import attrgetter

from offerd import allocator
from offerd.master.state.master import Master
from offerd.master.state.records import Framework, Task, TaskListing
from offerd.master.views.listings import FrameworkListing, Snapshot, list_agent, list_framework
from offerd.master.views.restricted import RestrictedMaster
from offerd.wire.json.pieces import batches
from offerd.wire.steps import Steps

AGENTS_PER_STEP = 64
MANY_TASKS = 50_000

_listing = attrgetter("listing")


def take_snapshot(master: Master) -> Steps[Snapshot]:
    """Take a snapshot of as much as the reader of this master may see."""
    return (yield from finish_snapshot(master, (yield from take_raw_snapshot(master))))


def finish_snapshot(master: Master, snapshot: Snapshot) -> Steps[Snapshot]:
    with closing(snapshot.filling):  # If the reader leaves, the rest is not worth doing.
        for _ in snapshot.filling:
            yield None
    if isinstance(master, RestrictedMaster):
        yield from master.restrict(snapshot)
    return snapshot


def take_raw_snapshot(master: Master) -> Steps[Snapshot]:
    """Update the agents' listings in steps, and take the snapshot in the last one. `finish_snapshot` must follow."""
    stale = master.agents.changed
    # Make at most two passes, or a reader would never catch up with a cluster that changes faster than this.
    for _ in range(2 * len(stale) // AGENTS_PER_STEP):
        if len(stale) <= AGENTS_PER_STEP:
            break
        _refresh(master, [stale.pop() for _ in range(AGENTS_PER_STEP)])
        yield None
    if _collect_if_large(master):  # This shortens the collection in the last step, which is long already.
        yield None
    _refresh(master, stale)
    stale.clear()
    frameworks = {it: list_framework(it) for it in (*master.frameworks.values(), *master.completed_frameworks.values())}
    master.backlog.begin(filling := _list_work(master, frameworks))  # The job must end even if the reader leaves.
    return Snapshot(
        agents=list(map(_listing, master.agents.values())),
        recovered_agents=list(filter(None, map(master.registry.agents.encoded.get, master.agents.recovered))),
        unreachable_agents=len(master.registry.unreachable),
        frameworks=[frameworks[it] for it in master.frameworks.values()],
        completed_frameworks=[frameworks[it] for it in master.completed_frameworks.values()],
        filling=filling,
    )


def _list_work(master: Master, frameworks: dict[Framework, FrameworkListing]) -> Generator[None, None, None]:
    """Note in the first step which tasks there are, and collect their listings, which is ten times slower, later."""
    lists: list[tuple[list[Task], list[TaskListing]]] = []
    live: dict[Framework, list[Task]] = {framework: [] for framework in frameworks}
    # The garbage collector scans a list only once before it is frozen, so let that happen while these are empty.
    _collect_if_large(master)
    for framework, listing in frameworks.items():
        listing.executors += framework.executors
        listing.completed_tasks += framework.completed_tasks
        live[framework] += framework.tasks.values()
        live[framework] += framework.shadowed_tasks
        lists.append((live.pop(framework), listing.tasks))
        lists.append((list(framework.unreachable_tasks.values()), listing.unreachable_tasks))
    earlier = master.earlier_listings[id(lists)] = {}
    try:
        while lists:
            tasks, listings = lists.pop()
            for batch in batches(tasks):
                listings += map(earlier.get, batch, map(_listing, batch))
                yield
    finally:
        del master.earlier_listings[id(lists)]


def _collect_if_large(master: Master) -> bool:
    if is_large := sum(len(framework.tasks) for framework in master.frameworks.values()) > MANY_TASKS:
        master.services.collect_young_garbage()
    return is_large


def _refresh(master: Master, accounts: Iterable[allocator.Agent]) -> None:
    for account in accounts:
        if agent := master.agents.get(account.id):
            agent.listing = list_agent(agent)
