"""The v1 scheduler API."""

import asyncio
import uuid
from functools import partial

from offerd.master import frameworks
from offerd.master.calls import check_call, handle_call
from offerd.master.records import Framework
from offerd.master.settings import HEARTBEAT_SECONDS
from offerd.master.state import Master
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.model.throttles import Throttles
from offerd.net.calls import accepted_encoding, sent_encoding
from offerd.net.http import ACCEPTED, OK, Answer, Request, Response
from offerd.net.streams import RecordStream
from offerd.net.turn import Turn
from offerd.wire import ids
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call, Event

STREAM_ID = b"mesos-stream-id"

_SUBSCRIBE, _UPDATE_FRAMEWORK, _read_call = Call.SUBSCRIBE, Call.UPDATE_FRAMEWORK, views.SchedulerCall.FromString


class SchedulerApi:
    def __init__(self, master: Master, turn: Turn, throttles: Throttles | None) -> None:
        self._master, self._turn, self._throttles = master, turn, throttles

    def serve(self, request: Request) -> Answer:
        call = _read_call(sent_encoding(request).check(Call, request.body))
        if check_call(call) == _SUBSCRIBE:
            return self._subscribe(request, call.subscribe)
        framework = self._caller(request, call)
        if self._throttles and (throttle := self._throttles.of(framework.info.principal)):
            answer = self._turn.loop.create_future()
            throttle.submit(partial(self._perform_in_turn, request, call, answer), len(request.body))
            return answer
        return self._perform(framework, call)

    def _caller(self, request: Request, call: views.SchedulerCall) -> Framework:
        framework = self._master.frameworks.get(call.framework_id)
        if framework is None:
            raise InvalidError(f"Framework cannot be found: '{ids.text(call.framework_id)}' must SUBSCRIBE first")
        if (principal := request.caller.principal) and principal != framework.info.principal:
            raise _mismatch(principal, framework.info.principal)
        if framework.stream is None:
            raise ForbiddenError("Framework is not subscribed: its stream has closed, so it must SUBSCRIBE again")
        if framework.pid:
            raise ForbiddenError("Framework is not connected via HTTP: a v0 scheduler has taken it over")
        if request.headers.get(STREAM_ID) != framework.stream_id:
            raise InvalidError("A call needs the 'Mesos-Stream-Id' header that came with the latest subscription")
        return framework

    def _perform(self, framework: Framework, call: views.SchedulerCall) -> Response:
        return OK if handle_call(self._master, framework, call) == _UPDATE_FRAMEWORK else ACCEPTED

    def _perform_in_turn(self, request: Request, call: views.SchedulerCall, answer: asyncio.Future[Response]) -> None:
        if not answer.cancelled():
            try:
                answer.set_result(self._perform(self._caller(request, call), call))
            except Exception as error:
                answer.set_exception(error)

    def _subscribe(self, request: Request, call: Call.Subscribe) -> Answer:
        stream = RecordStream(self._turn, accepted_encoding(request), Event, HEARTBEAT_SECONDS)
        if STREAM_ID in request.headers:
            raise InvalidError("Subscribe calls should not include the 'Mesos-Stream-Id' header")
        if principal := request.caller.principal:
            if call.framework_info.HasField("principal") and call.framework_info.principal != principal:
                raise _mismatch(principal, call.framework_info.principal)
            call.framework_info.principal = principal
        stream_id = str(uuid.uuid4())
        if framework := frameworks.subscribe(self._master, call, stream):
            framework.stream_id = stream_id.encode()

        def on_lost() -> None:
            if framework:
                frameworks.disconnect(self._master, framework)

        return stream.response(on_lost, Mesos_Stream_Id=stream_id)


def _mismatch(proved: str, named: str) -> InvalidError:
    return InvalidError(f"Authenticated principal '{proved}' does not match principal '{named}' set in `FrameworkInfo`")
