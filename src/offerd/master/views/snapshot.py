"""Takes the state at one moment, for a reader that needs many turns of the event loop to go through it.

Tasks and agents each keep an immutable listing, so taking a snapshot copies references and little more. What a reader
renders from a listing serves every later reader, until that task or agent changes.
"""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from offerd import allocator
from offerd.allocator import Offer
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, AgentListing, Executor, Framework, Task, TaskListing
from offerd.master.views.paging import keep
from offerd.master.views.restricted import RestrictedMaster
from offerd.model.resources.algebra import Resources
from offerd.wire.cache import BoundedCache
from offerd.wire.json.pieces import batches, light_batches
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps

AGENTS_PER_STEP = 64
MANY_TASKS = 50_000

_listing = attrgetter("listing")


@dataclass(slots=True)
class FrameworkListing:
    info: pb.FrameworkInfo
    pid: str
    offer_constraints: bytes
    active: bool
    connected: bool
    recovered: bool
    registered_at: float
    reregistered_at: float
    unregistered_at: float
    used: dict[str, Resources]
    offers: list[Offer]
    inverse_offers: list[bytes]
    shows_commands: bool = True
    executors: list[Executor] = field(default_factory=list)
    tasks: list[TaskListing] = field(default_factory=list)
    unreachable_tasks: list[TaskListing] = field(default_factory=list)
    completed_tasks: list[TaskListing] = field(default_factory=list)


@dataclass(slots=True)
class Snapshot:
    agents: list[AgentListing]
    recovered_agents: list[bytes]  # Each is an encoded AgentInfo.
    unreachable_agents: int
    frameworks: list[FrameworkListing]
    completed_frameworks: list[FrameworkListing]
    filling: Generator[None, None, None]  # The frameworks' lists of tasks are complete once this job has ended.


def current_listing(master: Master, agent: Agent) -> AgentListing:
    """The agent's cached listing, which is made anew if the agent has changed."""
    if agent.listing is None or agent.account in master.agents.changed:
        agent.listing = list_agent(agent)
        master.agents.changed.discard(agent.account)
    return agent.listing


def list_agent(agent: Agent) -> AgentListing:
    account = agent.account
    return AgentListing(
        id=agent.id,
        encoded_info=agent.encoded_info,
        pid=agent.pid,
        version=agent.version,
        capabilities=agent.capabilities,
        active=account.active,
        deactivated=agent.deactivated,
        drain=agent.drain,
        drain_started_at=agent.drain_started_at,
        registered_at=agent.registered_at,
        reregistered_at=agent.reregistered_at,
        total=account.total,
        used=account.used_by_role(),
        offered=account.offered_by_role(),
    )


def list_framework(framework: Framework) -> FrameworkListing:
    """List a framework without its tasks and executors, which a snapshot adds."""
    return FrameworkListing(
        info=framework.info,
        pid=framework.pid,
        offer_constraints=framework.offer_constraints,
        active=framework.account.active,
        connected=framework.stream is not None,
        recovered=framework.recovered,
        registered_at=framework.registered_at,
        reregistered_at=framework.reregistered_at,
        unregistered_at=framework.unregistered_at,
        used=framework.account.used_by_role(),
        offers=list(framework.account.offers),
        inverse_offers=[state.encoded for state in framework.inverse_offers.values()],
    )


def take_snapshot(master: Master) -> Steps[Snapshot]:
    """Take a snapshot of as much as the reader of this master may see."""
    return (yield from finish_snapshot(master, (yield from take_raw_snapshot(master))))


def finish_snapshot(master: Master, snapshot: Snapshot) -> Steps[Snapshot]:
    with closing(snapshot.filling):  # If the reader leaves, the rest is not worth doing.
        for _ in snapshot.filling:
            yield None
    if isinstance(master, RestrictedMaster):
        yield from _restrict(master, snapshot)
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
    next(filling := _list_work(master, frameworks))
    master.backlog.add(filling)  # The job must end even if the reader leaves.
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
        yield
        while lists:
            tasks, listings = lists.pop()
            for batch in light_batches(tasks):
                # The time goes to waiting for memory, and in a loop as short as this one the waits overlap.
                present = [task.listing for task in batch]
                listings += map(earlier.get, batch, present) if earlier else present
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


def _restrict(master: RestrictedMaster, snapshot: Snapshot) -> Steps[None]:
    """Remove hidden tasks, executors and roles from a snapshot, which has no hidden frameworks to begin with."""
    for framework in (*snapshot.frameworks, *snapshot.completed_frameworks):
        yield from _restrict_work(master, framework)
    if not master.permits.allow_all("view_roles"):
        agents: list[AgentListing] = []
        for batch in batches(snapshot.agents):
            agents += map(master.visible_agent, batch)
            yield None
        snapshot.agents = agents
        snapshot.recovered_agents = list(map(master.visible_encoded_info, snapshot.recovered_agents))


def _restrict_work(master: RestrictedMaster, framework: FrameworkListing) -> Steps[None]:
    info, executors, framework.shows_commands = framework.info, framework.executors, master.shows_commands
    if not master.permits.allow_all("view_executors"):
        executors[:] = yield from keep(executors, lambda it: master.sees_executors_of(info, it.spec.user))
    if not master.permits.allow_all("view_tasks"):
        is_visible = BoundedCache(partial(master.sees_tasks_of, info))
        for tasks in (framework.tasks, framework.unreachable_tasks, framework.completed_tasks):
            tasks[:] = yield from keep(tasks, lambda it: is_visible[it.user])
