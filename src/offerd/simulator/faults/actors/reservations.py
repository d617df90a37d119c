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


class Change(NamedTuple):
    operation: Operation
    mark: Marker | None  # Of what it makes.

    def apply(self, resources: Resources) -> Resources:
        return conversion_of(self.operation).apply(resources)


def choose_change(env: Environment, at_hand: Resources, role: str, hostname: str, agent_id: str) -> Change | None:
    """Something that can be done with these resources: reserve, then make a volume, and undo both."""
    made = sorted((kind for kind in at_hand.scalars if kind.dynamic and not kind.revocable), key=lambda it: it.order)
    if not made or env.chance(0.3):
        plain = env.random.choice([_CPUS, _DISK, _DISK])
        if plain not in at_hand:
            return None
        mark = env.durability.new_mark(hostname, agent_id)
        wanted = to_messages(plain.map_kinds(lambda kind: reserved(kind, role, mark)))
        return Change(Operation(type=Operation.RESERVE, reserve=Operation.Reserve(resources=wanted)), mark)
    disks = [kind for kind in made if kind.name == DISK.name]
    kind = env.random.choice(disks if disks and env.chance(0.6) else made)
    amount = at_hand.scalars[kind]
    if kind.name == DISK.name and not kind.volume_id and env.chance(0.8):
        mark, volume = env.durability.new_mark(hostname, agent_id), kind.message()
        volume.disk.persistence.id = volume.disk.volume.container_path = mark.text
        volume.disk.volume.mode = pb.Volume.RW
        wanted = to_messages(Resources({kind_of(volume, amount): amount}))
        return Change(Operation(type=Operation.CREATE, create=Operation.Create(volumes=wanted)), mark)
    if env.chance(0.5):
        return None
    env.durability.release(kind)
    unwanted = to_messages(Resources({kind: amount}))
    if kind.volume_id:
        return Change(Operation(type=Operation.DESTROY, destroy=Operation.Destroy(volumes=unwanted)), None)
    return Change(Operation(type=Operation.UNRESERVE, unreserve=Operation.Unreserve(resources=unwanted)), None)
