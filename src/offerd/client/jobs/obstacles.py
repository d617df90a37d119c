"""Why a request could not be met even by an idle cluster."""

from collections.abc import Sequence

from offerd.client.jobs.placement import Lot, is_usable, place, quantity, take
from offerd.client.jobs.request import Prefer, Request
from offerd.model.resources.scalars import format_scalar

_UNITS = {"mem": " MB of mem", "disk": " MB of disk"}


def find_obstacle(request: Request, role: str, agents: Sequence[Lot]) -> str | None:
    """A sentence, or None if the request can be met in time. `agents` hold their total resources."""
    if not agents:
        return "The cluster has no active agent."
    lots = [
        Lot(lot.agent, lot.free.filter(lambda kind: kind.allocatable_to(role) and is_usable(kind, request.prefer)))
        for lot in agents
        if lot.agent.suits(request)
    ]
    if not lots:
        wishes = [*map(str, request.constraints), *(f"a {name!r}" for name in (request.one_per, request.same) if name)]
        return f"No agent has {' and '.join(wishes)}."
    if not any(take(lot.free, request) for lot in lots):
        return _too_large(request, role, lots)
    if (request.gang or request.one_per) and (room := len(place(request, request.count, lots))) < request.count:
        how = f"one per {request.one_per}" if request.one_per else "at once"
        return f"The job needs {request.count} tasks, {how}, and the whole cluster has room for {room}."
    return None


def _too_large(request: Request, role: str, lots: list[Lot]) -> str:
    agent = "matching agent" if request.constraints else "agent"
    whose = f"{'reserved ' if request.prefer == Prefer.RESERVED_ONLY else ''}for role {role!r}"
    for name, wanted in request.quantities.items():
        most = max(sum(quantity(amount) for kind, amount in lot.free.items() if kind.name == name) for lot in lots)
        if most < wanted:
            return (
                f"A task needs {_amount(name, wanted)}, and no {agent} is large enough: "
                f"the largest has {_amount(name, most)} {whose}."
            )
    needs = ", ".join(_amount(name, wanted) for name, wanted in request.quantities.items())
    return f"A task needs {needs}, and no one {agent} has all of that {whose}."


def _amount(name: str, thousandths: int) -> str:
    return format_scalar(thousandths) + _UNITS.get(name, f" {name}")
