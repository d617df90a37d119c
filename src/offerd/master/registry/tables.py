"""The registry's tables, cached in memory and written through to the store."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeAlias, TypeVar

import msgspec
from google.protobuf.message import Message

from offerd.model.access.users import Login
from offerd.model.services import Store
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.internal_pb2 import UpdateSlaveMessage
from offerd.wire.proto.maintenance_pb2 import Schedule
from offerd.wire.proto.quota_pb2 import QuotaConfig
from offerd.wire.proto.registry_pb2 import AgentLoss, AgentOwner, FrameworkOwner, RemovedFramework

M = TypeVar("M", bound=Message)

TaskKey: TypeAlias = tuple[bytes, bytes]  # The IDs of a framework and of its task.

SCHEDULE = b"schedule"
USERS = "users"


class Table(Mapping[bytes, M], Generic[M]):
    """Messages by key. A change shows here at once, but no peer may hear of it before `Store.when_durable`."""

    def __init__(self, store: Store, name: str, kind: type[M]) -> None:
        self._store, self._name, self._kind = store, name, kind
        self.encoded = store.load(name)

    def __getitem__(self, key: bytes) -> M:
        return self._kind.FromString(self.encoded[key])

    def get(self, key: bytes) -> M | None:  # type: ignore[override]
        """Faster than the inherited method, which raises and catches an exception for each miss."""
        return self[key] if key in self.encoded else None

    def __contains__(self, key: object) -> bool:
        return key in self.encoded

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)

    def put(self, key: bytes, message: M) -> None:
        self.put_encoded(key, message.SerializeToString(deterministic=True))

    def put_encoded(self, key: bytes, value: bytes) -> None:
        if self.encoded.get(key) != value:
            self.encoded[key] = value
            self._store.put(self._name, key, value)

    def discard(self, key: bytes) -> None:
        if self.encoded.pop(key, None) is not None:
            self._store.delete(self._name, key)


class Kills:
    """The `KillTaskMessage`s that agents may have missed. Each key is a `Task` that has only its three IDs."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._count = store, name, 0
        self._by_agent: dict[bytes, dict[TaskKey, bytes]] = {}
        for key, message in store.load(name).items():
            task = views.Task.FromString(key)
            self._by_agent.setdefault(task.agent_id, {})[task.framework_id, task.task_id] = message
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def of(self, agent_id: bytes) -> Mapping[TaskKey, bytes]:
        return self._by_agent.get(agent_id, {})

    def put(self, agent_id: bytes, task: TaskKey, message: bytes) -> None:
        kills = self._by_agent.setdefault(agent_id, {})
        if kills.get(task) != message:
            self._count += task not in kills
            kills[task] = message
            self._store.put(self._name, _key_of_kill(agent_id, task), message)

    def discard(self, agent_id: bytes, task: TaskKey) -> None:
        if (kills := self._by_agent.get(agent_id)) and kills.pop(task, None):
            self._count -= 1
            self._store.delete(self._name, _key_of_kill(agent_id, task))
            if not kills:
                del self._by_agent[agent_id]


def _key_of_kill(agent_id: bytes, task: TaskKey) -> bytes:
    return views.Task(agent_id=agent_id, framework_id=task[0], task_id=task[1]).SerializeToString()


class Logins:
    """The table of users, as JSON by name. The daemon's `Evaluator` has them in memory."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def load(self) -> list[Login]:
        return decode_logins(self._store.load(USERS))

    def put(self, login: Login) -> None:
        self._store.put(USERS, login.user.name.encode(), msgspec.json.encode(login))


def decode_logins(table: Mapping[bytes, bytes]) -> list[Login]:
    return [msgspec.json.decode(value, type=Login) for value in table.values()]


class Registry:
    def __init__(self, store: Store) -> None:
        # By the agent's ID. An agent is in at most one of these.
        self.agents = Table(store, "agents", pb.AgentInfo)
        self.unreachable = Table(store, "unreachable", pb.TimeInfo)
        self.gone = Table(store, "gone", pb.TimeInfo)
        # By the ID of an agent that is admitted or unreachable. One that is drained is deactivated too.
        self.deactivated = Table(store, "deactivated", pb.AgentID)
        self.drains = Table(store, "drains", pb.DrainInfo)
        self.drain_notices = Table(store, "drain_notices", pb.TimeInfo)  # When a drain that kills nothing yet began.
        self.operations = Table(store, "operations", UpdateSlaveMessage.Operations)  # See `operations.pending`.
        self.agent_owners = Table(store, "agent_owners", AgentOwner)
        self.kills = Kills(store, "kills")
        self.losses = Table(store, "losses", AgentLoss)  # By the agent's ID. See `agents.losses`.
        self.schedule = Table(store, "schedule", Schedule)  # Its one key is SCHEDULE.
        self.down_machines = Table(store, "down_machines", pb.MachineID)  # By `machine_key`.
        # By the role's name.
        self.weights = Table(store, "weights", pb.WeightInfo)
        self.quotas = Table(store, "quotas", QuotaConfig)
        self.removed_frameworks = Table(store, "removed_frameworks", RemovedFramework)
        self.framework_owners = Table(store, "framework_owners", FrameworkOwner)
        self.logins = Logins(store)

    def has_agent(self, agent_id: bytes) -> bool:
        """Whether the agent is admitted or unreachable."""
        return agent_id in self.agents or agent_id in self.unreachable

    def reactivate(self, agent_id: bytes) -> None:
        self.deactivated.discard(agent_id)
        self.drains.discard(agent_id)
        self.drain_notices.discard(agent_id)

    def forget(self, agent_id: bytes) -> None:
        self.reactivate(agent_id)
        for table in (self.agents, self.unreachable, self.gone, self.operations, self.agent_owners):
            table.discard(agent_id)
        for task in list(self.kills.of(agent_id)):
            self.kills.discard(agent_id, task)


def machine_key(hostname: str, ip: str) -> bytes:
    """Maintenance identifies a machine by its hostname, in any letter case, and its IP address."""
    return f"{hostname.lower()} {ip}".encode()
