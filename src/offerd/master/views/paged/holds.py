"""What the allocator holds on agents for requests that wait."""

from collections import defaultdict
from collections.abc import Iterable

from offerd.allocator import Request
from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.master.views.paged.waiting import requester, still_waits
from offerd.model.legacy_json import Json, quantities_json
from offerd.wire import ids
from offerd.wire.steps import Steps

MAX_FORECASTS = 20  # Each looks at a sample of the agents.


def holds_on(master: Master, agents: Iterable[Agent]) -> Steps[list[Json]]:
    """One entry for each request, the longest waiting first. One of a hidden framework has only its `agents`."""
    held: defaultdict[Request, dict[bytes, int]] = defaultdict(dict)
    for agent in agents:
        for hold in () if agent.removed else agent.account.holds:
            slots = held[hold.request]
            slots[agent.id] = slots.get(agent.id, 0) + hold.agents[agent.account].slots
    rows: list[Json] = []
    for request in sorted(held, key=lambda it: it.since):
        row: Json = {"agents": list(map(ids.text, held[request]))}
        if master.framework(request.client.framework.id):
            amounts = {name: it * sum(held[request].values()) for name, it in request.slot.quantities.items()}
            row |= requester(request.client) | {"request": request.name, "resources": quantities_json(amounts)}
            if len(rows) < MAX_FORECASTS and still_waits(request) and not request.is_minimum:
                deciding = master.allocator.why_request(request)["reasons"][0]
                row["expected_start"] = deciding.get("expected_start")
        rows.append(row)
        yield None
    return rows
