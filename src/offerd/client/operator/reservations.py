"""Making reservations and volumes. The API must name resources exactly, so most changes first read the agent's."""

from collections.abc import Callable, Iterable

import msgspec

from offerd.client.connection.master import MasterConnection
from offerd.model.errors import ConflictError, InvalidError, NotFoundError
from offerd.model.identifiers import natural_key
from offerd.model.listings.records import Reservation, Volume
from offerd.model.listings.reservations import reservations_of, volumes_of
from offerd.model.parsers import with_megabytes
from offerd.model.resources.algebra import NOTHING, Resources, format_scalar, to_thousandths
from offerd.model.resources.decoding import from_messages
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import Kind
from offerd.model.resources.operations import as_reserved, as_volume
from offerd.model.resources.text_forms import parse_resources
from offerd.model.roles import DEFAULT_ROLE, validate_role
from offerd.wire.codec import parse_json_list
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call


class _Agent(msgspec.Struct):
    id: str
    hostname: str
    reserved_resources_full: dict[str, msgspec.Raw]
    used_resources_full: msgspec.Raw


class _Agents(msgspec.Struct):
    slaves: list[_Agent]


async def list_reservations(master: MasterConnection, agent_id: str) -> list[Reservation]:
    return [it for agent in await _agents(master, agent_id) for it in reservations_of(*_holdings(agent))]


async def list_volumes(master: MasterConnection, agent_id: str) -> list[Volume]:
    return [it for agent in await _agents(master, agent_id) for it in volumes_of(*_holdings(agent))]


async def reserve(master: MasterConnection, agent_id: str, role: str, text: str) -> None:
    if validate_role(role) == DEFAULT_ROLE:
        raise InvalidError("Nothing can be reserved for the default role '*'. Name another.")
    resources = to_messages(as_reserved(parse_plain(text), role, master.login.config.principal))
    call = Call.ReserveResources(agent_id=pb.AgentID(value=agent_id), resources=resources)
    await _change(master, Call(type=Call.RESERVE_RESOURCES, reserve_resources=call), "unreserved")


async def unreserve(master: MasterConnection, agent_id: str, role: str, text: str | None) -> None:
    held = await _of_role(master, agent_id, role, lambda kind: kind.dynamic and kind.volume_id is None)
    if not held:
        raise NotFoundError(
            f"Role {role!r} has nothing to unreserve on this agent. A volume must be destroyed first, "
            "and a reservation in the agent's --resources can only be changed there."
        )
    resources = to_messages(held if text is None else _take(held, parse_plain(text), role))
    call = Call.UnreserveResources(agent_id=pb.AgentID(value=agent_id), resources=resources)
    await _change(master, Call(type=Call.UNRESERVE_RESOURCES, unreserve_resources=call), "reserved")


async def create_volume(
    master: MasterConnection, agent_id: str, role: str, volume_id: str, size: float, path: str
) -> None:
    if not (amount := to_thousandths(size)):
        raise InvalidError("A volume needs a size above zero.")
    disks = await _of_role(master, agent_id, role, lambda kind: kind.name == "disk" and kind.volume_id is None)
    fitting = [kind for kind, room in disks.scalars.items() if (kind.unit == amount if kind.unit else room >= amount)]
    if not fitting:
        most = format_scalar(max(disks.scalars.values(), default=0))
        raise ConflictError(
            f"The volume needs {format_scalar(amount)} MB of disk that is reserved for role {role!r}, "
            f"and the agent has {most} MB. Reserve more first."
        )
    volumes = to_messages(as_volume(fitting[0], amount, volume_id, path, master.login.config.principal))
    call = Call.CreateVolumes(agent_id=pb.AgentID(value=agent_id), volumes=volumes)
    await _change(master, Call(type=Call.CREATE_VOLUMES, create_volumes=call), "reserved")


async def destroy_volume(master: MasterConnection, agent_id: str, role: str, volume_id: str) -> None:
    if not (volume := await _of_role(master, agent_id, role, lambda kind: kind.volume_id == volume_id)):
        raise NotFoundError(f"Role {role!r} has no volume {volume_id!r} on this agent.")
    call = Call.DestroyVolumes(agent_id=pb.AgentID(value=agent_id), volumes=to_messages(volume))
    await master.call(Call(type=Call.DESTROY_VOLUMES, destroy_volumes=call))


def parse_plain(text: str) -> Resources:
    resources = parse_resources(with_megabytes(text))
    if not resources or any(kind.reserved for kind in resources.kinds()):
        raise InvalidError(f"Write resources as cpus:2;mem:1G, above zero and with no role, and not as {text!r}.")
    return resources


async def _change(master: MasterConnection, call: Call, source: str) -> None:
    try:
        await master.call(call)
    except ConflictError as error:
        remedy = f"This takes only what is {source} and used by no task, on an agent that is connected."
        raise ConflictError(f"{str(error).rstrip('.')}. {remedy}") from None


def _take(held: Resources, wanted: Resources, role: str) -> Resources:
    """Pick `wanted` out of the role's reservations, which may differ in their principal and labels."""
    taken = NOTHING
    for kind, amount in held.items():
        share = Resources.of([(kind.unreserved, amount)]) & wanted
        taken, wanted = taken + Resources.of((kind, part) for _, part in share.items()), wanted - share
    if wanted:
        raise ConflictError(f"Role {role!r} has only this to unreserve on the agent: {held}.")
    return taken


async def _of_role(master: MasterConnection, agent_id: str, role: str, keep: Callable[[Kind], bool]) -> Resources:
    if not agent_id:
        raise InvalidError("The agent's ID is empty.")
    [agent] = await _agents(master, agent_id)
    return _parse(agent.reserved_resources_full.values()).filter(lambda kind: kind.role == role and keep(kind))


async def _agents(master: MasterConnection, agent_id: str) -> list[_Agent]:
    agents = (await master.get_as(_Agents, "/master/slaves", {"slave_id": agent_id} if agent_id else {})).slaves
    if agent_id and not agents:
        raise NotFoundError(f"There is no agent {agent_id!r} in the cluster now.")
    return sorted(agents, key=lambda agent: natural_key(agent.hostname))


def _holdings(agent: _Agent) -> tuple[str, str, Resources, Resources]:
    """The agent's ID and hostname, what is reserved on it, and what is used."""
    reserved = _parse(agent.reserved_resources_full.values())
    return agent.id, agent.hostname, reserved, _parse([agent.used_resources_full]) if reserved else NOTHING


def _parse(lists: Iterable[msgspec.Raw]) -> Resources:
    return from_messages(resource for listed in lists for resource in parse_json_list(pb.Resource, bytes(listed)))
