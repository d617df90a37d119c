"""The reservations and volumes that frameworks and the operator ask for."""

from typing import NamedTuple

from offerd.model.resources.algebra import Resources
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import CPUS, DISK, kind_of
from offerd.model.resources.operations import conversion_of
from offerd.simulator.faults.checks.durability import Marker, reserved
from offerd.simulator.faults.environment import Environment
from offerd.wire.proto import mesos_pb2 as pb

Operation = pb.Offer.Operation

_CPUS, _DISK = Resources({CPUS: 500}), Resources({DISK: 64_000})


class ResourceChange(NamedTuple):
    operation: Operation
    marker: Marker | None  # Names the reservation or volume that the operation makes, if any.

    def apply(self, resources: Resources) -> Resources:
        return conversion_of(self.operation).apply(resources)

    def on_acknowledged(self) -> None:
        if self.marker:
            self.marker.acknowledged = True


def choose_change(
    env: Environment, available: Resources, role: str, hostname: str, agent_id: str
) -> ResourceChange | None:
    """Pick an operation that these resources allow: RESERVE, CREATE, DESTROY or UNRESERVE."""
    dynamic = sorted(
        (kind for kind in available.scalars if kind.dynamic and not kind.revocable), key=lambda it: it.order
    )
    if not dynamic or env.chance(0.3):
        plain = env.random.choice([_CPUS, _DISK, _DISK])
        if plain not in available:
            return None
        marker = env.durability.new_marker(hostname, agent_id)
        wanted = to_messages(plain.map_kinds(lambda kind: reserved(kind, role, marker)))
        return ResourceChange(Operation(type=Operation.RESERVE, reserve=Operation.Reserve(resources=wanted)), marker)
    disks = [kind for kind in dynamic if kind.name == DISK.name]
    kind = env.random.choice(disks if disks and env.chance(0.6) else dynamic)
    amount = available.scalars[kind]
    if kind.name == DISK.name and not kind.volume_id and env.chance(0.8):
        marker, volume = env.durability.new_marker(hostname, agent_id), kind.message()
        volume.disk.persistence.id = volume.disk.volume.container_path = marker.text
        volume.disk.volume.mode = pb.Volume.RW
        wanted = to_messages(Resources({kind_of(volume, amount): amount}))
        return ResourceChange(Operation(type=Operation.CREATE, create=Operation.Create(volumes=wanted)), marker)
    if env.chance(0.5):
        return None
    env.durability.release(kind)
    unwanted = to_messages(Resources({kind: amount}))
    if kind.volume_id:
        return ResourceChange(Operation(type=Operation.DESTROY, destroy=Operation.Destroy(volumes=unwanted)), None)
    return ResourceChange(Operation(type=Operation.UNRESERVE, unreserve=Operation.Unreserve(resources=unwanted)), None)
