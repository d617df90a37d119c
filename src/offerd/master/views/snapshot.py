"""The state at one moment, for a reader that takes many turns of the event loop to go through it.

Tasks and agents each keep an immutable listing, so taking a snapshot copies references and little more, and what a
reader renders from a listing serves every later reader until that task or agent changes.
"""

import gc
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from operator import attrgetter

from offerd.allocator import Offer
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Executor, Framework, Task, TaskListing
from offerd.model.access.acls import Permits
from offerd.model.resources.algebra import Resources
from offerd.wire.json.pieces import batches
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps

AGENTS_PER_STEP = 64
MANY_TASKS = 50_000

_listing = attrgetter("listing")


@dataclass(slots=True)
class AgentListing:
    id: bytes
    encoded_info: bytes
    pid: str
    version: str
    capabilities: frozenset[int]
    active: bool
    deactivated: bool
    drain: pb.DrainInfo | None
    drain_started_at: float
    registered_at: float
    reregistered_at: float
    total: Resources
    used: dict[str, Resources]  # By the role that it is allocated to.
    offered: dict[str, Resources]
    # The rest are filled in by the first reader of each. `replace` does not copy them.
    legacy_json: bytes | None = field(default=None, init=False)
    encoded: bytes | None = field(default=None, init=False)
    json: bytes | None = field(default=None, init=False)
    restricted: "tuple[Permits, AgentListing | None] | None" = field(default=None, init=False)  # See `restricted`.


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
    executors: list[Executor] = field(default_factory=list)
    tasks: list[TaskListing] = field(default_factory=list)
    unreachable_tasks: list[TaskListing] = field(default_factory=list)
    completed_tasks: list[TaskListing] = field(default_factory=list)


@dataclass(slots=True)
class Snapshot:
    agents: list[AgentListing]
    awaited_agents: list[bytes]  # Each an AgentInfo.
    unreachable_agents: int
    frameworks: list[FrameworkListing]
    completed_frameworks: list[FrameworkListing]
    filling: Generator[None, None, None]  # The lists of tasks are whole once this has ended.


def take_snapshot(master: Master) -> Steps[Snapshot]:
    """As much as this master lets its reader see."""
    return (yield from finish_snapshot(master, (yield from take_raw_snapshot(master))))


def finish_snapshot(master: Master, snapshot: Snapshot) -> Steps[Snapshot]:
    with closing(snapshot.filling):  # If the reader leaves, the rest is not worth doing.
        for _ in snapshot.filling:
            yield None
    return (yield from master.visible_part(snapshot))


def take_raw_snapshot(master: Master) -> Steps[Snapshot]:
    """Yields empty pieces while it brings the agents' listings up to date, and takes the snapshot in its last step."""
    stale = master.stale_agents
    # Twice through at most, or a reader would never catch up with a cluster that changes faster than this.
    for _ in range(2 * len(stale) // AGENTS_PER_STEP):
        if len(stale) <= AGENTS_PER_STEP:
            break
        _refresh([stale.pop() for _ in range(AGENTS_PER_STEP)])
        yield None
    if _collect_if_large(master):  # That leaves little for the collection in the last step, which is long enough.
        yield None
    _refresh(stale)
    stale.clear()
    frameworks = {it: list_framework(it) for it in (*master.frameworks.values(), *master.completed_frameworks.values())}
    master.spread(filling := _list_work(master, frameworks))  # So that it ends even if the reader leaves.
    return Snapshot(
        agents=list(map(_listing, master.agents.values())),
        awaited_agents=list(filter(None, map(master.registry.agents.encoded.get, master.awaited_agents))),
        unreachable_agents=len(master.registry.unreachable),
        frameworks=[frameworks[it] for it in master.frameworks.values()],
        completed_frameworks=[frameworks[it] for it in master.completed_frameworks.values()],
        filling=filling,
    )


def _list_work(master: Master, frameworks: dict[Framework, FrameworkListing]) -> Generator[None, None, None]:
    """Its first step notes which tasks there are. Looking into them all would take ten times as long, so it waits."""
    lists: list[tuple[list[Task], list[TaskListing]]] = []
    live: dict[Framework, list[Task]] = {framework: [] for framework in frameworks}
    # A list is only looked through by its first collection, so these have theirs while empty.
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
        gc.collect(0)
    return is_large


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
    """Without its tasks and executors."""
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
        inverse_offers=[notice.encoded for notice in framework.inverse_offers.values()],
    )


def _refresh(agents: Iterable[Agent]) -> None:
    for agent in agents:
        agent.listing = list_agent(agent)
