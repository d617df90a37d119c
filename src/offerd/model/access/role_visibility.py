"""Reservations name roles, so whoever may not view a role does not see what is reserved for it."""

from collections.abc import Iterable

from offerd.model.access.evaluator import Permits
from offerd.model.resources.algebra import Resources
from offerd.model.resources.operations import resources_in
from offerd.wire.proto import mesos_pb2 as pb


def visible_resources(permits: Permits, resources: Resources) -> Resources:
    return resources.filter(lambda kind: not kind.reserved or permits.allow("view_roles", kind.role))


def visible_info(permits: Permits, info: pb.AgentInfo) -> pb.AgentInfo:
    seen = pb.AgentInfo.FromString(info.SerializePartialToString())
    del seen.resources[:]
    seen.resources.extend(visible_messages(permits, info.resources))
    return seen


def visible_messages(permits: Permits, resources: Iterable[pb.Resource]) -> list[pb.Resource]:
    """Leave out the resources that are reserved for, or allocated to, a role that the reader may not view."""
    return [
        it
        for it in resources
        if _sees(permits, it)
        and (not it.HasField("allocation_info") or permits.allow("view_roles", it.allocation_info.role))
    ]


def sees_resources(permits: Permits, operation: pb.Offer.Operation) -> bool:
    return all(_sees(permits, resource) for resource in resources_in(operation))


def _sees(permits: Permits, resource: pb.Resource) -> bool:
    role = resource.reservations[-1].role if resource.reservations else resource.role
    return role == "*" or permits.allow("view_roles", role)
