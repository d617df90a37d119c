"""The v1 scheduler API."""

import asyncio
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

from offerd.daemons.master.long_calls import LongCalls, fail
from offerd.master.dispatch import begin_call, check_call
from offerd.master.frameworks import subscription
from offerd.master.settings import HEARTBEAT_SECONDS
from offerd.master.state.master import Master
from offerd.master.state.records import Framework
from offerd.master.validation.authorization import apply_user_defaults
from offerd.master.validation.frameworks import Parsed, read_subscription
from offerd.model.access.rate_limits import Throttle, Throttles
from offerd.model.errors import ForbiddenError, InvalidError, OfferdError
from offerd.net.http import ACCEPTED, OK, Answer, Request, Response, Takeover
from offerd.net.server.calls import accepted_encoding, sent_encoding
from offerd.net.server.event_streams import RecordStream
from offerd.net.turn import Turn
from offerd.wire import ids
from offerd.wire.codec import STEP_BYTES
from offerd.wire.errors import WireError
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call, Event
from offerd.wire.steps import Steps

STREAM_ID = b"mesos-stream-id"

_SUBSCRIBE, _UPDATE_FRAMEWORK, _read_call = Call.SUBSCRIBE, Call.UPDATE_FRAMEWORK, views.SchedulerCall.FromString
_STORED = (Call.TEARDOWN, Call.KILL)  # These are answered once what they wrote is durable.

# The result of a call's steps. A SUBSCRIBE gives a function, which subscribes only as the answer is sent: before
# that, nothing would notice the connection closing.
Outcome: TypeAlias = "Response | Callable[[], Takeover] | asyncio.Future[Outcome]"


class SchedulerApi:
    def __init__(self, master: Master, turn: Turn, throttles: Throttles | None) -> None:
        self._master, self._turn, self._throttles = master, turn, throttles
        self._calls = LongCalls(master.backlog)

    def serve(self, request: Request) -> Answer:
        sender = request.headers.get(STREAM_ID) or request.connection
        if len(request.body) > STEP_BYTES or sender in self._calls.busy:
            return self._answer(self._calls.submit(sender, self._read(request), len(request.body)))
        outcome = self._begin(request, _read_call(sent_encoding(request).check(Call, request.body)))
        if isinstance(outcome, Response):
            return outcome
        return self._answer(self._calls.submit(sender, outcome, len(request.body)))

    def _answer(self, outcome: Outcome) -> Answer:
        if isinstance(outcome, asyncio.Future):
            return self._answer_later(outcome)
        return outcome if isinstance(outcome, Response) else outcome()

    async def _answer_later(self, outcome: Outcome) -> Response | Takeover:
        while isinstance(outcome, asyncio.Future):
            outcome = await outcome
        return outcome if isinstance(outcome, Response) else outcome()

    def _read(self, request: Request) -> Steps[Outcome]:
        call = _read_call((yield from sent_encoding(request).check_in_steps(Call, request.body)))
        return (yield from _steps_of(self._begin(request, call)))

    def _begin(self, request: Request, call: views.SchedulerCall) -> Response | Steps[Outcome]:
        if (kind := check_call(call)) == _SUBSCRIBE:
            return self._read_subscription(request, call.subscribe)
        framework = self._caller(request, call)
        if self._throttles and (throttle := self._throttles.of(framework.principal)):
            return self._throttle(throttle, request, call)
        return self._perform(framework, call, kind)

    def _caller(self, request: Request, call: views.SchedulerCall) -> Framework:
        framework = self._master.frameworks.get(call.framework_id)
        if framework is None:
            raise InvalidError(f"Framework cannot be found: '{ids.text(call.framework_id)}' must SUBSCRIBE first")
        if (principal := request.caller.principal) and principal != framework.principal:
            if self._master.evaluator.user(principal):
                raise ForbiddenError(f"Not authorized: the framework is not that of the user '{principal}'")
            raise _mismatch(principal, framework.principal)
        if framework.stream is None:
            raise ForbiddenError("Framework is not subscribed: its stream has closed, so it must SUBSCRIBE again")
        if framework.pid:
            raise ForbiddenError("Framework is not connected via HTTP: a v0 scheduler has taken it over")
        if request.headers.get(STREAM_ID) != framework.stream_id:
            raise InvalidError("A call needs the 'Mesos-Stream-Id' header that came with the latest subscription")
        return framework

    def _perform(self, framework: Framework, call: views.SchedulerCall, kind: int) -> Response | Steps[Outcome]:
        steps = begin_call(self._master, framework, call)
        if steps is None and kind not in _STORED:
            return ACCEPTED
        return self._complete(steps or (), kind)

    def _complete(self, steps: Iterable[float | None], kind: int) -> Steps[Outcome]:
        yield from steps
        if kind not in _STORED:
            return OK if kind == _UPDATE_FRAMEWORK else ACCEPTED
        answer: asyncio.Future[Outcome] = self._turn.loop.create_future()
        self._master.store.when_durable(lambda: None if answer.cancelled() else answer.set_result(ACCEPTED))
        return ACCEPTED if answer.done() else answer

    def _throttle(self, throttle: Throttle, request: Request, call: views.SchedulerCall) -> Steps[Outcome]:
        answer: asyncio.Future[Outcome] = self._turn.loop.create_future()

        def perform() -> Steps[Outcome]:
            return (yield from _steps_of(self._perform(self._caller(request, call), call, call.type)))

        def submit() -> None:
            if not answer.cancelled():
                try:
                    answer.set_result(self._calls.submit(request.headers[STREAM_ID], perform(), len(request.body)))
                except (OfferdError, WireError) as error:
                    fail(answer, error)

        yield from ()  # As steps, this runs only after the caller's earlier calls.
        throttle.submit(submit, len(request.body))
        return answer

    def _read_subscription(self, request: Request, call: Call.Subscribe) -> Steps[Outcome]:
        info = call.framework_info
        if principal := request.caller.principal:
            if info.HasField("principal") and info.principal != principal:
                raise _mismatch(principal, info.principal)
            info.principal = principal
        apply_user_defaults(self._master, info)
        return partial(self._subscribe, request, call, (yield from read_subscription(self._master.allocator, call)))

    def _subscribe(self, request: Request, call: Call.Subscribe, parsed: Parsed) -> Takeover:
        stream = RecordStream(self._turn, accepted_encoding(request), Event, HEARTBEAT_SECONDS)
        if STREAM_ID in request.headers:
            raise InvalidError("Subscribe calls should not include the 'Mesos-Stream-Id' header")
        stream_id = str(uuid.uuid4())
        if framework := subscription.subscribe(self._master, call, stream, parsed):
            framework.stream_id = stream_id.encode()

        def on_lost() -> None:
            if framework:
                subscription.disconnect(self._master, framework)

        return stream.response(on_lost, Mesos_Stream_Id=stream_id)


def _steps_of(begun: Response | Steps[Outcome]) -> Steps[Outcome]:
    return begun if isinstance(begun, Response) else (yield from begun)


def _mismatch(proved: str, named: str) -> InvalidError:
    return InvalidError(f"Authenticated principal '{proved}' does not match principal '{named}' set in `FrameworkInfo`")
