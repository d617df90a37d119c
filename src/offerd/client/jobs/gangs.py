"""The environment variables by which the tasks of a gang find each other."""

from collections import Counter
from collections.abc import Sequence
from math import ceil

from offerd.client.jobs.request import Request
from offerd.client.jobs.task import Slot
from offerd.model.errors import InvalidError
from offerd.model.tasks import INTERFACE_VARIABLE

MAX_VARIABLE_BYTES = 128 << 10  # Linux starts no program that has a longer environment variable.


def gang_variables(request: Request, slots: Sequence[Slot]) -> list[dict[str, str]]:
    """The variables of each task. `slots` are in the order of their indexes. Tasks of no gang get none."""
    if not request.gang:
        return [{}] * len(slots)
    addresses = ",".join(":".join([slot.agent.hostname, *map(str, slot.ports)]) for slot in slots)
    if len(f"OFFERD_GANG_ADDRESSES={addresses}".encode()) >= MAX_VARIABLE_BYTES:
        raise InvalidError(
            f"The addresses of a gang of {len(slots):,} take {len(addresses):,} bytes, and Linux allows a variable "
            f"{MAX_VARIABLE_BYTES:,}. Use fewer tasks or ports."
        )
    shared = {"OFFERD_GANG_HOSTS": ",".join(slot.agent.hostname for slot in slots), "OFFERD_GANG_ADDRESSES": addresses}
    return [shared | own for own in _torch_variables(request, slots)] if request.torch else [shared] * len(slots)


def _torch_variables(request: Request, slots: Sequence[Slot]) -> list[dict[str, str]]:
    """What torchrun would set."""
    shared = {
        "WORLD_SIZE": str(len(slots)),
        "MASTER_ADDR": slots[0].agent.hostname,
        "MASTER_PORT": str(slots[0].ports[-1]),
        "OMP_NUM_THREADS": str(ceil(request.cpus) or 1),  # By default, each task starts a thread for every core.
        # Gloo would listen at the address of the machine's own name, which is often one of loopback.
        INTERFACE_VARIABLE: "GLOO_SOCKET_IFNAME",
    }
    # Programs take LOCAL_RANK for the number of their GPU. A task sees only its own, so it counts as a machine.
    machines = [slot.index if request.gpus else slot.agent.id for slot in slots]
    sizes, ranked = Counter(machines), Counter[int | str]()
    members = []
    for slot, machine in zip(slots, machines, strict=True):
        own = {"RANK": str(slot.index), "LOCAL_RANK": str(ranked[machine]), "LOCAL_WORLD_SIZE": str(sizes[machine])}
        members.append(shared | own)
        ranked[machine] += 1
    return members
