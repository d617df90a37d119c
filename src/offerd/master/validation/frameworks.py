"""Validates a `FrameworkInfo`, and changes to one."""

from collections import Counter

from offerd.allocator import Allocator, Subscription
from offerd.master.settings import MasterSettings
from offerd.master.state.records import Capability, capabilities_of, roles_of
from offerd.model.errors import InvalidError
from offerd.model.identifiers import validate_id
from offerd.model.roles import DEFAULT_ROLE, require_few_roles, validate_role
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Steps
from offerd.wire.text import mend_in_steps

MAX_DURATION_SECONDS = 2**63 / 1e9  # Mesos keeps nanoseconds in 64 bits.

Parsed = Subscription | InvalidError  # An error is kept as a value, since others may have to be reported before it.


def check_framework(info: pb.FrameworkInfo, settings: MasterSettings) -> None:
    if Capability.MULTI_ROLE in capabilities_of(info):
        if info.HasField("role"):
            raise InvalidError("'FrameworkInfo.role' must not be set when the framework is MULTI_ROLE capable")
    elif info.roles:
        raise InvalidError("'FrameworkInfo.roles' must not be set when the framework is not MULTI_ROLE capable")
    require_few_roles(info.roles)
    for role, times in Counter(roles_of(info)).items():
        if times > 1:
            raise InvalidError(f"'FrameworkInfo.roles' contains duplicate items: {role}")
        check_role(role, settings)
    if info.id.value:
        validate_id(info.id.value.encode())
    if info.user == "root" and not settings.root_submissions:
        raise InvalidError("User 'root' is not allowed to run frameworks without --root_submissions set")
    if not abs(info.failover_timeout) <= MAX_DURATION_SECONDS:
        raise InvalidError(f"The framework failover_timeout ({info.failover_timeout}) is invalid: use under 292 years")


def check_change(old: pb.FrameworkInfo, new: pb.FrameworkInfo) -> None:
    if (old.HasField("principal"), old.principal) != (new.HasField("principal"), new.principal):
        raise InvalidError("Changing framework's principal is not allowed.")
    for name in ("user", "checkpoint"):
        if (before := getattr(old, name)) != (after := getattr(new, name)):
            raise InvalidError(f"Updating 'FrameworkInfo.{name}' is unsupported; it is '{before}', not '{after}'")


def check_role(role: str, settings: MasterSettings) -> None:
    validate_role(role)
    if settings.roles is not None and role != DEFAULT_ROLE and role not in settings.roles:
        raise InvalidError(f"Role '{role}' is not present in the master's --roles")


def read_subscription(allocator: Allocator, call: Call.Subscribe | Call.UpdateFramework) -> Steps[Parsed]:
    """Do the slow part of checking the call."""
    yield from mend_in_steps(call)
    info, suppressed = call.framework_info, call.suppressed_roles[:]
    try:
        checked = yield from allocator.read_subscription_in_steps(info, suppressed, call.offer_constraints)
    except InvalidError as error:
        return InvalidError(str(error))
    yield None
    return checked
