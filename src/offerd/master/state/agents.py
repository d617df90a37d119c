"""The agents that the master knows, and the state of each."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import msgspec

from offerd import allocator
from offerd.master.registry.tables import Registry, TaskKey
from offerd.master.state.lifecycle import AGENT_TRANSITIONS, REMOVAL_STATES, TRANSIENT_STATES, AgentChange, AgentState
from offerd.master.state.records import Agent, Claim, ExecutorSpec, Operation, Task, TaskListing, TaskState
from offerd.model.errors import InvariantError
from offerd.model.resources.algebra import Resources
from offerd.model.services import Mailer, address_of
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.splitting import Buffer
from offerd.wire.steps import Job


class ReportedTask(msgspec.Struct, gc=False):
    listing: TaskListing
    update_uuid: bytes
    claim: Claim
    started_at: float  # The time of its first status, or infinite if it has none.


class AlikeTasks(msgspec.Struct, gc=False):
    """Tasks in a batch of a report that have all this in common, so that they can be accounted for together."""

    framework_id: bytes
    executor_id: bytes
    role: str
    size: Resources  # Those of the first. The others have the same scalars, but may have other ports.
    state: TaskState
    update_state: TaskState  # Counts only for a task with an `update_uuid`.
    time_limit: float
    ended_at: float  # The time of the last status, if they have ended and have one. Otherwise infinite.
    members: dict[TaskKey, ReportedTask] = {}


class ReportedExecutor(NamedTuple):
    framework_id: bytes
    role: str
    spec: ExecutorSpec


class AgentReport(msgspec.Struct):
    """What an agent says of itself when it registers or re-registers, once `agents.reports` has checked it."""

    id: bytes  # Empty until a new agent has been given one.
    pid: str
    machine: bytes
    info: pb.AgentInfo
    total: Resources
    version: str
    capabilities: frozenset[int]
    resource_version: bytes
    offerd_version: str
    encoded_info: bytes = b""  # With the ID.
    identity: str | None = None  # The one that its sender has proved. See `agents.identities`.
    is_draining: bool = False
    frameworks: dict[bytes, pb.FrameworkInfo] = {}
    frameworks_need_steps: bool = False  # There are many, or they are large.
    tasks: dict[TaskKey, AlikeTasks] = {}  # The group of each task.
    batches: list[list[AlikeTasks]] = []  # The groups in order. A batch is the work of one step.
    executors: list[ReportedExecutor] = []


class Agents(dict[bytes, Agent]):
    """The records of agents by ID, and what the master knows of agents that have no record."""

    def __init__(self, master_id: str, registry: Registry, mailer: Mailer, changed: set[allocator.Agent]) -> None:
        super().__init__()
        self._master_id, self._registry, self._mailer, self._numbers = master_id, registry, mailer, count()
        self._by_pid: dict[str, Agent] = {}
        self._by_address: dict[str, list[Agent]] = {}  # By IP address and port.
        self._transient: dict[bytes, AgentState] = {}
        # Agents whose listing is out of date. The allocator adds to this set whenever it changes an agent.
        self.changed = changed
        # Agents that an earlier master admitted, until each has finished re-registering or being removed.
        self.recovered = set(registry.agents)

        self.unread_reports: dict[str, list[Buffer]] = {}  # By pid. A newer report empties the older one's list.
        self.held_reports: deque[Job] = deque()  # Each job reads one sender's report, and then its later messages.
        self.pending_reports: dict[bytes, AgentReport] = {}  # These wait for the registry. By the agent's ID.
        self.pending_pids: set[str] = set()  # The senders of the pending reports.
        self.unlogged: list[tuple[str, str, str]] = []  # The ID, pid and hostname of agents that have just joined.
        self.unreachable_tasks: dict[bytes, dict[Task, None]] = {}  # By the agent's ID.
        self.orphaned_operations: set[Operation] = set()  # These want feedback for a framework that is not known.

    def new_id(self) -> bytes:
        return ids.encode(f"{self._master_id}-S{next(self._numbers)}")

    def state_of(self, agent_id: bytes) -> AgentState:
        if state := self._transient.get(agent_id):
            return state
        if agent := self.get(agent_id):
            return agent.state
        if agent_id in self._registry.agents.encoded:
            return AgentState.RECOVERED
        if agent_id in self._registry.unreachable.encoded:
            return AgentState.UNREACHABLE
        return AgentState.GONE if agent_id in self._registry.gone.encoded else AgentState.UNKNOWN

    def allows(self, agent_id: bytes, change: AgentChange) -> bool:
        return (self.state_of(agent_id), change) in AGENT_TRANSITIONS

    def advance(self, agent_id: bytes, change: AgentChange) -> AgentState:
        """Move an agent to its next state. Call this before changing the registry, which `state_of` reads."""
        row = self.state_of(agent_id), change
        if (state := AGENT_TRANSITIONS.get(row)) is None:
            raise InvariantError(f"impossible change of agent {agent_id!r}: {change} when {row[0]}")
        if state in TRANSIENT_STATES:
            self._transient[agent_id] = state
        else:
            self._transient.pop(agent_id, None)
        if agent := self.get(agent_id):
            agent.state = state
            self.changed.add(agent.account)
        return state

    def is_in_transition(self, agent_id: bytes) -> bool:
        """Whether the master is in the middle of admitting or removing the agent, and may not know all its tasks."""
        return agent_id in self._transient or agent_id in self.pending_reports

    def in_transition(self) -> set[bytes]:
        return self._transient.keys() | self.pending_reports.keys()

    def at_address(self, address: str) -> Sequence[Agent]:
        return self._by_address.get(address, ())

    def at(self, pid: str) -> Agent | None:
        agent = self._by_pid.get(pid)
        return None if agent is None or agent.removed else agent

    def sender(self, pid: str, agent_id: bytes) -> Agent | None:
        """The agent that a message names, if the message came from that agent's pid."""
        agent = self.get(agent_id)
        return agent if agent and agent.pid == pid and agent.state not in REMOVAL_STATES else None

    def move(self, agent: Agent, pid: str) -> None:
        """Set the agent's pid, which is empty once it is removed. A link that no agent uses any more is closed."""
        if pid == agent.pid:
            return
        if self._by_pid.get(agent.pid) is agent:
            del self._by_pid[agent.pid]
            (neighbours := self._by_address[address_of(agent.pid)]).remove(agent)
            if not neighbours:
                del self._by_address[address_of(agent.pid)]
                self._mailer.unlink(agent.pid)
        if pid:
            neighbours = self._by_address.setdefault(address_of(pid), [])
            if earlier := self._by_pid.get(pid):  # Its removal is under way.
                neighbours.remove(earlier)
            neighbours.append(agent)
            self._by_pid[pid] = agent
        agent.pid = pid
