"""What the master stores. Everything else it learns again from the agents and frameworks that return."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar, overload

from google.protobuf.message import Message

from offerd.model.services import Store
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.internal_pb2 import UpdateSlaveMessage
from offerd.wire.proto.maintenance_pb2 import Schedule
from offerd.wire.proto.quota_pb2 import QuotaConfig

M = TypeVar("M", bound=Message)
T = TypeVar("T")

SCHEDULE = b"schedule"


class Table(Mapping[bytes, M], Generic[M]):
    """Messages by key. A change shows here at once; tell nobody of it before `Store.when_durable`."""

    def __init__(self, store: Store, name: str, kind: type[M]) -> None:
        self._store, self._name, self._kind = store, name, kind
        self.encoded = store.load(name)

    def __getitem__(self, key: bytes) -> M:
        return self._kind.FromString(self.encoded[key])

    @overload
    def get(self, key: bytes, /) -> M | None: ...
    @overload
    def get(self, key: bytes, /, default: M | T) -> M | T: ...
    def get(self, key: bytes, /, default: object = None) -> object:
        """Most agents are in no table but one, and the inherited method raises and catches for each miss."""
        return self[key] if key in self.encoded else default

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


class Registry:
    def __init__(self, store: Store) -> None:
        # By the agent's ID. An agent is in at most one of these.
        self.agents = Table(store, "agents", pb.AgentInfo)
        self.unreachable = Table(store, "unreachable", pb.TimeInfo)
        self.gone = Table(store, "gone", pb.TimeInfo)
        # By the ID of an agent that is admitted or unreachable. One that is drained is deactivated too.
        self.deactivated = Table(store, "deactivated", pb.AgentID)
        self.drains = Table(store, "drains", pb.DrainInfo)
        self.operations = Table(store, "operations", UpdateSlaveMessage.Operations)  # See `pledges`.
        self.schedule = Table(store, "schedule", Schedule)  # Its one key is SCHEDULE.
        self.down_machines = Table(store, "down_machines", pb.MachineID)  # By `machines.machine_key`.
        # By the role's name.
        self.weights = Table(store, "weights", pb.WeightInfo)
        self.quotas = Table(store, "quotas", QuotaConfig)

    def has_agent(self, agent_id: bytes) -> bool:
        """Admitted or unreachable."""
        return agent_id in self.agents or agent_id in self.unreachable

    def reactivate(self, agent_id: bytes) -> None:
        self.deactivated.discard(agent_id)
        self.drains.discard(agent_id)

    def forget(self, agent_id: bytes) -> None:
        self.reactivate(agent_id)
        for table in (self.agents, self.unreachable, self.gone, self.operations):
            table.discard(agent_id)
