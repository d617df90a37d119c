"""Keeps a user from taking over another's framework while a new master does not know it yet.

As in Mesos, a new master learns of a framework from its scheduler or from its agents, whichever comes first, and IDs
are easy to guess. So the registry records whose each framework of a user is.
"""

from offerd.master.registry.removed_frameworks import is_numbered
from offerd.master.state.master import Master
from offerd.model.access.privileges import needs_grants
from offerd.model.errors import ForbiddenError
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.registry_pb2 import FrameworkOwner
from offerd.wire.steps import Job


def record_owner(master: Master, info: pb.FrameworkInfo) -> None:
    if master.evaluator.user(info.principal):
        master.registry.framework_owners.put(ids.encode(info.id.value), FrameworkOwner(principal=info.principal))


def check_claim(master: Master, info: pb.FrameworkInfo) -> None:
    """Check a subscription under an ID that the master does not know."""
    if not (info.id.value and needs_grants(master.evaluator.permits(info.principal))):
        return
    if owner := master.registry.framework_owners.get(framework_id := ids.encode(info.id.value)):
        if owner.principal != info.principal:
            raise ForbiddenError(f"Not authorized: the framework '{info.id.value}' is another user's")
    elif is_numbered(framework_id) and (master.agents.recovered or master.registry.unreachable):
        raise ForbiddenError(
            f"Not authorized: nothing shows that the framework '{info.id.value}' is that of '{info.principal}', and "
            "an agent that is away may have its tasks. Subscribe without an ID"
        )


def prune_owners(master: Master) -> Job:
    """Forget the owners of frameworks that have not come back since the election."""
    for framework_id in list(master.registry.framework_owners):
        if framework_id not in master.frameworks:
            master.registry.framework_owners.discard(framework_id)
        yield None
