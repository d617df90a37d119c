"""Checks that no change is lost once the master or an agent has acknowledged it."""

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
    acknowledged: bool = False
    released: bool = False  # Somebody has asked to undo it.
    checked_at: int = -1  # How many writes the registry and the agent's disk had had at the last search.


class DurabilityChecks:
    def __init__(self) -> None:
        self.markers: dict[str, Marker] = {}
        self.gone_agents: list[str] = []
        # The values that a role's weight or quota may have: the last one acknowledged, and those received since.
        self._values: defaultdict[tuple[str, str], list[float | None]] = defaultdict(lambda: [None])
        self._numbers = count()

    def new_marker(self, hostname: str, agent_id: str) -> Marker:
        text = f"mark{next(self._numbers):04}"
        marker = self.markers[text] = Marker(text, hostname, agent_id)
        return marker

    def release(self, kind: Kind) -> None:
        self.markers[kind.volume_id or kind.message().reservations[-1].labels.labels[0].key].released = True

    def value_received(self, setting: str, role: str, value: float | None) -> None:
        self._values[setting, role].append(value)

    def value_acknowledged(self, setting: str, role: str, value: float | None) -> None:
        values = self._values[setting, role]
        if value in values:
            del values[: values.index(value)]

    def check_master(self, master: Master) -> None:
        for (setting, role), values in self._values.items():
            quota = master.allocator.quotas.get(role)
            guaranteed = quota.guarantees["cpus"] if quota else None
            value = master.allocator.weights.get(role) if setting == "weight" else guaranteed
            require(value in values, f"an acknowledged {setting} was lost", role=role, found=value, wanted=values)
        for agent_id in self.gone_agents:
            agent = master.agents.get(key := ids.encode(agent_id))  # A gone agent is listed until its tasks have ended.
            is_gone = key in master.registry.gone and (agent is None or agent.removed)
            require(is_gone, "an agent marked gone has returned", agent=agent_id)

    def check_disks(self, registry: Disk, machines: dict[str, Disk]) -> None:
        """An acknowledged marker must be on its agent's disk or in the registry, unless the agent has been removed."""
        for marker in self.markers.values():
            if marker.released:
                continue
            machine = machines[marker.hostname]
            if not marker.acknowledged:  # The answer may be on its way while its agent is removed.
                marker.released = not _is_registered(marker, registry) and not _is_stored(marker, machine)
            elif marker.checked_at != (writes := registry.writes + machine.writes):
                marker.checked_at = writes
                if not _is_stored(marker, machine):
                    marker.released = not _is_registered(marker, registry)
                    is_safe = marker.released or any(_holds(it.values(), marker) for it in registry.tables.values())
                    require(is_safe, "an acknowledged reservation or volume was lost", marker=marker.text)

    def missing_from(self, hostname: str, total: Resources) -> list[str]:
        templates = [kind.template for kind in total.kinds()]
        required = [it for it in self.markers.values() if it.acknowledged and not it.released]
        return [marker.text for marker in required if marker.hostname == hostname and not _holds(templates, marker)]


def reserved(kind: Kind, role: str, marker: Marker) -> Kind:
    labels = pb.Labels(labels=[pb.Label(key=marker.text)])
    return kind.with_reservations([Reservation(type=Reservation.DYNAMIC, role=role, labels=labels)])


def _is_registered(marker: Marker, registry: Disk) -> bool:
    agent_id = ids.encode(marker.agent_id)
    return agent_id in registry.tables["agents"] or agent_id in registry.tables["unreachable"]


def _is_stored(marker: Marker, machine: Disk) -> bool:
    return _holds(machine.tables["agent"].values(), marker)


def _holds(rows: Iterable[bytes], marker: Marker) -> bool:
    text = marker.text.encode()
    return any(text in row for row in rows)
