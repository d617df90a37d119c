"""What users have been told is done, and so must never be undone unless they ask."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from offerd.master.state.master import Master
from offerd.model.errors import require
from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import Kind, Reservation
from offerd.simulator.store import Disk
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb


@dataclass(slots=True)
class Marker:
    """A reservation's label or a volume's ID. It is unique, so a search of stored bytes finds it in any format."""

    text: str
    hostname: str
    agent_id: str
    promised: bool = False
    released: bool = False  # Somebody has asked to undo it.
    seen_at: int = -1  # The number of writes to its two disks when it was last looked for.


class DurabilityChecks:
    def __init__(self) -> None:
        self.marks: dict[str, Marker] = {}
        self.gone: list[bytes] = []
        # For the weight or the quota of a role: the last value acknowledged, then those that were taken in since.
        self._values: defaultdict[tuple[str, str], list[float | None]] = defaultdict(lambda: [None])
        self._numbers = count()

    def new_mark(self, hostname: str, agent_id: str) -> Marker:
        text = f"mark{next(self._numbers):04}"
        mark = self.marks[text] = Marker(text, hostname, agent_id)
        return mark

    def release(self, kind: Kind) -> None:
        self.marks[kind.volume_id or kind.message().reservations[-1].labels.labels[0].key].released = True

    def value_taken(self, what: str, role: str, value: float | None) -> None:
        self._values[what, role].append(value)

    def value_acknowledged(self, what: str, role: str, value: float | None) -> None:
        values = self._values[what, role]
        if value in values:
            del values[: values.index(value)]

    def check_master(self, master: Master) -> None:
        for (what, role), values in self._values.items():
            if what == "weight":
                value = master.allocator.weights.get(role)
            else:
                value = quota.guarantees["cpus"] if (quota := master.allocator.quotas.get(role)) else None
            require(value in values, f"an acknowledged {what} was lost", role=role, found=value, wanted=values)
        for agent_id in self.gone:
            agent = master.agents.get(agent_id)  # It is listed until its tasks have been written off.
            is_out = agent_id in master.registry.gone and (agent is None or agent.removed)
            require(is_out, "an agent marked gone has returned", agent=agent_id)

    def check_disks(self, registry: Disk, machines: dict[str, Disk]) -> None:
        """Until the agent has it, the master must. One that the master has removed takes its durability with it."""
        for mark in self.marks.values():
            if not mark.promised and not mark.released:  # The answer may be on its way while its agent is removed.
                mark.released = not _is_registered(mark, registry) and not _is_stored(mark, machines[mark.hostname])
        for mark in self.kept():
            machine = machines[mark.hostname]
            if mark.seen_at == (writes := registry.writes + machine.writes):
                continue
            mark.seen_at = writes
            if not _is_stored(mark, machine):
                mark.released = not _is_registered(mark, registry)
                is_safe = mark.released or any(_holds(table.values(), mark) for table in registry.tables.values())
                require(is_safe, "an acknowledged reservation or volume was lost", mark=mark.text)

    def missing_from(self, hostname: str, total: Resources) -> list[str]:
        templates = [kind.template for kind in total.kinds()]
        return [mark.text for mark in self.kept() if mark.hostname == hostname and not _holds(templates, mark)]

    def kept(self) -> list[Marker]:
        return [mark for mark in self.marks.values() if mark.promised and not mark.released]


def reserved(kind: Kind, role: str, mark: Marker) -> Kind:
    labels = pb.Labels(labels=[pb.Label(key=mark.text)])
    return kind.with_reservations([Reservation(type=Reservation.DYNAMIC, role=role, labels=labels)])


def _is_registered(mark: Marker, registry: Disk) -> bool:
    agent_id = ids.encode(mark.agent_id)
    return agent_id in registry.tables["agents"] or agent_id in registry.tables["unreachable"]


def _is_stored(mark: Marker, machine: Disk) -> bool:
    return _holds(machine.tables["agent"].values(), mark)


def _holds(rows: Iterable[bytes], mark: Marker) -> bool:
    text = mark.text.encode()
    return any(text in row for row in rows)
