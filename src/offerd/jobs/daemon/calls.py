"""Answers the calls that the master passes on, each once all that its answer shows is durable."""

from collections.abc import Callable, Generator
from functools import partial

import msgspec
import structlog

from offerd.daemons.master.jobs.channel import Call, Reply
from offerd.jobs import api
from offerd.jobs.access import Caller
from offerd.jobs.core import JobsCore
from offerd.master.backlog import Backlog
from offerd.model.access.evaluator import Evaluator, Permits
from offerd.model.errors import InvalidError, OfferdError, UnavailableError
from offerd.net.http import HttpError, refusal
from offerd.wire.cache import BoundedCache
from offerd.wire.errors import WireError
from offerd.wire.steps import Job

log = structlog.get_logger()


class Calls:
    def __init__(self, core: JobsCore, send: Callable[[Reply], None]) -> None:
        self._core, self._send = core, send
        self._backlog = Backlog(core.state.clock)
        self._permits: BoundedCache[bytes, Permits] = BoundedCache(
            lambda claims: Evaluator().vouched(msgspec.json.decode(claims)), 16 << 20, lambda claims: 4096 + len(claims)
        )

    def begin(self, call: Call, may_wait: bool = True) -> None:
        self._backlog.begin(self._answer(call, may_wait))

    def _answer(self, call: Call, may_wait: bool) -> Job:
        given, result = None, None
        try:
            route = api.find_route(call.is_change, call.path)
            given = _decode(call, route)
            caller = Caller(self._permits[call.claims], given.account)
            if may_wait and isinstance(given, api.JobQuery) and given.wait and self._hold(call, caller, given):
                return
            result = route.handle(self._core, caller, given)
            if isinstance(result, Generator):
                result = yield from result
            status, body = 200, msgspec.json.encode(result)
        except (OfferdError, WireError) as error:
            # Clients repeat a call after a 503, and a limit of the core's calls for a quick refusal.
            response = refusal(HttpError(429, str(error)) if isinstance(error, UnavailableError) else error)
            assert response and isinstance(response.body, bytes)
            status, body = response.status, response.body
        except Exception:
            if call.is_change:
                raise
            log.exception("a read of the jobs framework failed", path=call.path)
            status, body = 500, b"Internal error; the master's log has the details"
        reply = Reply(call.number, status, body, api.subject_of(given, result) if call.is_change else "")
        self._core.state.store.when_durable(partial(self._send, reply))

    def _hold(self, call: Call, caller: Caller, query: api.JobQuery) -> bool:
        """Put the call off until its job has ended or its time is up. Returns False if the job has ended already."""
        if (job := self._core.job(caller, query.name)).ended:
            return False
        clock = self._core.state.clock

        def answer() -> None:
            if waits:
                while waits:  # Emptying the list also undoes its cycle with this function.
                    waits.pop()()
                self.begin(call, may_wait=False)

        on_end = partial(clock.call_soon, answer)  # The core is then in the middle of a change.
        waits = [clock.call_later(query.wait, answer).cancel, self._core.queue.watch(job, on_end)]
        return True


def _decode(call: Call, route: api.Route) -> api.Input:
    try:
        return msgspec.json.decode(call.input, type=route.input, strict=call.is_change)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidError(f"Bad {'body' if call.is_change else 'query'}: {str(error)[:500]}") from None
