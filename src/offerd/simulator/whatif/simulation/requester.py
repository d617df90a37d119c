"""A framework that asks for what it needs, as offerd's library does."""

from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from offerd.allocator import MAX_COUNT, MAX_REQUESTS, Offer
from offerd.simulator.whatif.model import Workload
from offerd.simulator.whatif.simulation.backlog import Line, Waiting, need_of
from offerd.simulator.whatif.simulation.framework import Framework
from offerd.wire.proto import mesos_pb2 as pb

if TYPE_CHECKING:
    from offerd.simulator.whatif.simulation.engine import Simulation

JOBS_IN_ORDER = 4  # Of one shape. The rest of them share one request, and are asked for anew before their turn comes.


@dataclass(slots=True)
class _Asked:
    line: Line
    missing: int
    is_last: bool = False  # Of the line's jobs that were asked for in order.


class Requester(Framework):
    """It stays suppressed, and has requests open for its oldest jobs."""

    def __init__(self, engine: "Simulation", workload: Workload, number: int) -> None:
        super().__init__(engine, workload, number)
        self._asked: list[_Asked] = []
        self._stale = False

    def submit(self, waiting: Waiting) -> None:
        self._check(self.backlog.add(waiting))

    def ask(self) -> None:
        backlog = self.backlog
        if not (self._stale or (backlog.behind and len(backlog.window) < self.workload.lookahead)):
            return
        self._refill()
        self._stale, self._asked = False, self._in_order()
        messages = []
        for position, asked in enumerate(self._asked):
            messages.append(message := pb.Request())
            message.CopyFrom(need_of(asked.line.shape).message)
            message.name, message.count = str(position), asked.missing
        self.allocator.request(self.account, messages)

    def offered(self, offers: list[Offer]) -> None:
        start, gangs = self.engine.start, {}
        for offer in offers:
            asked = self._asked[position := int(offer.request_name or 0)]
            line, acceptance = asked.line, self.allocator.accept([offer])
            if gang := line.shape.gang:
                if position not in gangs:
                    gangs[position] = start(self, line, gang)
                gangs[position].hold(acceptance, offer.resources)
            else:
                slot = need_of(line.shape).slot
                for _ in range(offer.slots):
                    resources = slot.resources if offer.agent.all_plain else slot.take(acceptance.remaining, 1)
                    start(self, line, 1).hold(acceptance, resources)
            acceptance.finish(0)
            asked.missing -= offer.slots
            line.asked -= offer.slots
            self._stale |= asked.is_last and not asked.missing
            self._check(line)
        self.ask()

    def _check(self, line: Line) -> None:
        """Each call costs as much as all its requests, so it waits until half of what a line wants is missing."""
        if line in self.backlog.window:
            wanted = min(line.tasks, line.shape.gang * JOBS_IN_ORDER or MAX_COUNT)
            self._stale |= 2 * line.asked <= wanted

    def _in_order(self) -> list[_Asked]:
        window, parts = self.backlog.window, list[tuple[float, _Asked]]()
        depth = max(1, min(JOBS_IN_ORDER, 2 * self.workload.lookahead // max(len(window), 1)))
        for line in window:
            line.asked = 0
            if len(window) > 1 or line.shape.gang:
                for waiting in islice(line.jobs, depth):
                    parts.append((waiting.serial, _Asked(line, waiting.left)))
                    line.asked += waiting.left
            if rest := line.tasks - line.asked:
                if line.asked:
                    parts[-1][1].is_last = True
                if not line.shape.gang:
                    parts.append((inf, _Asked(line, min(rest, MAX_COUNT))))
                    line.asked += min(rest, MAX_COUNT)
        parts.sort(key=lambda part: part[0])
        return [asked for _, asked in parts[:MAX_REQUESTS]]
