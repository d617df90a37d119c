"""What may change when an agent restarts and keeps its ID."""

from collections.abc import Iterator

from offerd.model.resources.decoding import from_messages
from offerd.model.resources.ranges import Ranges
from offerd.wire.proto import mesos_pb2 as pb


def forbidden_changes(before: pb.AgentInfo, now: pb.AgentInfo, *, additive: bool) -> Iterator[str]:
    """Describe each change of flags that would need a new agent ID."""
    if before.hostname != now.hostname:
        yield f"--hostname was {before.hostname}, and is now {now.hostname}"
    if before.domain != now.domain and (before.HasField("domain") or not additive):
        yield f"--domain was {_domain(before)}, and is now {_domain(now)}"
    had, has = from_messages(before.resources), from_messages(now.resources)
    if lost := had - (had & has):
        yield f"--resources was '{had}', and now lacks '{lost}'"
    elif had != has and not additive:
        yield f"--resources now adds '{has - had}', and --reconfiguration_policy is equal"
    for attribute in before.attributes:
        if not any(_covers(other, attribute) for other in now.attributes):
            yield f"--attributes has dropped or changed '{attribute.name}'"
    for attribute in () if additive else now.attributes:
        if attribute not in before.attributes:
            yield f"--attributes has a new '{attribute.name}', and --reconfiguration_policy is equal"


def _domain(info: pb.AgentInfo) -> str:
    domain = info.domain.fault_domain
    return f"{domain.region.name}/{domain.zone.name}" if info.HasField("domain") else "not set"


def _covers(now: pb.Attribute, before: pb.Attribute) -> bool:
    if now.name == before.name and now.type == before.type == pb.Value.RANGES:
        return _ranges(before) <= _ranges(now)
    return now == before


def _ranges(attribute: pb.Attribute) -> Ranges:
    return Ranges.of((span.begin, span.end) for span in attribute.ranges.range)
