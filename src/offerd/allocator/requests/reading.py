"""Reading a REQUEST call. This changes nothing, so a bad call leaves the earlier requests open."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf

from offerd.allocator.state import State
from offerd.allocator.state.records import Client, Framework, Request
from offerd.allocator.state.subscription import match_cost_of
from offerd.model.constraints import Constraint, check_count, read_constraint, read_selector
from offerd.model.errors import InvalidError
from offerd.model.phrases import INVALID_REQUEST
from offerd.model.resources.decoding import from_encoded, require_few_resources
from offerd.model.roles import lineage
from offerd.model.slots.fitting import SlotSpec
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS
from offerd.model.units import format_time
from offerd.wire.cache import BoundedCache, total_length
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps, finish, map_in_steps

# Most requests are for one of a few sizes.
_slots = BoundedCache[tuple[bytes, ...], SlotSpec](lambda it: SlotSpec(from_encoded(it)), size=total_length)


def read_requests(
    state: State,
    framework: Framework,
    messages: Sequence[pb.Request],
    client_of: Callable[[str], Client],
    earlier: Sequence[Request],
) -> Steps[list[Request]]:
    """A message that repeats one of the `earlier` requests gives that same request, if none of it has been answered."""
    if len(messages) > MAX_REQUESTS:
        raise InvalidError(f"The call has {len(messages)} requests, and the most is {MAX_REQUESTS}: use 'count'")
    check_count([len(message.constraints) for message in messages])
    unanswered = {it.encoded: it for it in reversed(earlier) if it.missing == it.count}
    requests, read = [], partial(_read_request, state, framework, client_of)
    for number, message in enumerate(messages, 1):
        try:
            requests.append(request := unanswered.pop(message.SerializeToString(), None) or (yield from read(message)))
            if request.time_limit < inf:
                _check_time_limit(request, state.run_times.maximums)
        except InvalidError as error:
            which = repr(message.name) if message.name else number
            raise InvalidError(f"{INVALID_REQUEST} {which}: {error}") from None
    # An earlier request may have been answered, or cancelled, between two steps.
    return [
        it if it.missing == it.count and not it.replaced else finish(read(message))
        for it, message in zip(requests, messages, strict=True)
    ]


def _read_request(
    state: State, framework: Framework, client_of: Callable[[str], Client], message: pb.Request
) -> Steps[Request]:
    constraints: list[Constraint] = []
    if message.constraints:
        read = partial(read_constraint, limits=state.settings.regex_limits)
        constraints = yield from map_in_steps(read, message.constraints)
    yield None
    client = _requester(framework, message, client_of)
    if not 1 <= message.count <= MAX_COUNT:
        raise InvalidError(f"'count' must be from 1 to {MAX_COUNT}, not {message.count}")
    require_few_resources(message.resources)
    slot = _slots[tuple(map(pb.Resource.SerializeToString, message.resources))]
    for kind in () if slot.is_amounts else slot.resources.kinds():
        if not kind.allocatable_to(client.role.name):
            raise InvalidError(f"{kind} is reserved for a role other than '{client.role.name}'")
        if not client.framework.subscription.understands(kind):
            raise InvalidError(f"the framework lacks the capability to be offered {kind}")
    if message.HasField("spread") and message.HasField("same") and message.spread == message.same:
        raise InvalidError("'spread' and 'same' name one attribute, and the slots cannot both differ and agree in it")
    return Request(
        client=client,
        encoded=message.SerializeToString(),
        name=message.name if message.HasField("name") else None,
        slot=slot,
        count=message.count,
        missing=message.count,
        agent_id=message.agent_id.SerializeToString() if message.HasField("agent_id") else None,
        constraints=constraints,
        match_cost=(match_cost_of(message.constraints) if constraints else 0)
        + client.framework.subscription.match_costs.get(client.role.name, 0),
        is_gang=message.together,
        distinct=read_selector(message.distinct) if message.HasField("distinct") else None,
        same=read_selector(message.same) if message.HasField("same") else None,
        spread=read_selector(message.spread) if message.HasField("spread") else None,
        time_limit=message.time_limit.nanoseconds / 1e9 if message.HasField("time_limit") else inf,
        priority=message.priority,
        preemptible=message.preemptible,
        includes_offered=message.includes_offered,
    )


def _check_time_limit(request: Request, maximums: Mapping[str, float]) -> None:
    if (seconds := request.time_limit) <= 0:
        raise InvalidError(f"'time_limit' must be above zero, not {seconds:g} s; leave it out for no limit")
    for role in lineage(request.client.role.name):
        if seconds > maximums.get(role, inf):
            raise InvalidError(
                f"its time limit of {format_time(seconds)} is above the maximum run time of role '{role}', which is "
                f"{format_time(maximums[role])}; ask for less, or use another role"
            )


def _requester(framework: Framework, message: pb.Request, client_of: Callable[[str], Client]) -> Client:
    roles = framework.subscription.roles
    role = message.role if message.HasField("role") or len(roles) != 1 else next(iter(roles))
    if role in roles:
        return client_of(role)
    raise InvalidError(
        f"'role' must be one of the framework's roles ({', '.join(sorted(roles)[:10]) or 'it has none'})"
    )
