"""Serves v0 schedulers. A pid takes the place of v1's stream ID, and a lost link that of a closed stream.

A driver aborts on any error that it is sent, so most bad calls are only logged, as in Mesos.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, cast

import structlog
from google.protobuf.message import DecodeError, Message

from offerd.daemons.master.long_calls import LongCalls
from offerd.daemons.master.v0.translation import OLD_MESSAGES, DriverStream, as_call
from offerd.master.dispatch import begin_call, check_call
from offerd.master.frameworks import subscription
from offerd.master.state.master import Master
from offerd.master.state.records import Framework
from offerd.master.validation.authorization import apply_user_defaults
from offerd.master.validation.frameworks import Parsed, read_subscription
from offerd.model.access.rate_limits import Throttles
from offerd.model.errors import ForbiddenError, InvalidError, OfferdError, UnavailableError, UnsupportedError
from offerd.model.phrases import FAILED_OVER
from offerd.model.services import address_of
from offerd.net.auth.cram_md5 import Authenticator
from offerd.net.auth.driver_tokens import DriverTokens
from offerd.net.http import Request, is_libprocess_itself
from offerd.net.libprocess.link import MessageHandler
from offerd.net.libprocess.transport import MessageTransport, by_full_name
from offerd.wire import codec, ids
from offerd.wire.errors import WireError
from offerd.wire.json.rendering import shallow_class
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import v0_pb2 as v0
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Job, Steps, without_result

CALL = "mesos.scheduler.Call"
MAX_READ_AHEAD_BYTES = 8 << 20  # A driver waits for no answer, so past this its connection is not read.
_LAUNCHES = (pb.Offer.Operation.LAUNCH, pb.Offer.Operation.LAUNCH_GROUP)
_NO_FEEDBACK = (
    "The 'id' field was set in an offer operation, but operation feedback is not supported for the SchedulerDriver "
    "API; use the HTTP scheduler API for it"
)
_read_outermost = shallow_class(v0.Call.DESCRIPTOR).FromString

log = structlog.get_logger()


def is_subscription(call: bytes) -> bool:
    try:
        return bool(_read_outermost(call).type == Call.SUBSCRIBE)
    except DecodeError as error:
        raise WireError(f"Failed to parse protobuf as {CALL}: {error}") from None


_Subscription: TypeAlias = tuple[Call.Subscribe, bool]  # The call, and whether it may replace another scheduler.


class Schedulers:
    def __init__(
        self, master: Master, transport: MessageTransport, authenticator: Authenticator, throttles: Throttles | None
    ) -> None:
        self._master, self._transport = master, transport
        self._authenticator, self._throttles = authenticator, throttles
        self.tokens, self._calls = DriverTokens(), LongCalls(master.backlog)
        self._streams: dict[str, dict[str, DriverStream]] = {}  # The open ones, by address and then pid.
        self._subscribe_once_linked = transport.once_linked(partial(self._on_subscription, self._read_subscribe))

    def handlers(self) -> dict[str, MessageHandler]:
        once_linked = self._transport.once_linked
        by_kind: dict[type[Message], MessageHandler] = {
            internal.RegisterFrameworkMessage: once_linked(partial(self._on_subscription, self._read_register)),
            internal.ReregisterFrameworkMessage: once_linked(partial(self._on_subscription, self._read_reregister)),
            internal.DeactivateFrameworkMessage: self._on_deactivate,
            **{kind: partial(self._on_old_message, kind) for kind in OLD_MESSAGES},
        }
        return {CALL: self._on_call} | by_full_name(by_kind)

    def stream_of(self, pid: str) -> DriverStream | None:
        """The stream of the scheduler at this pid, if it is subscribed."""
        return self._streams.get(address_of(pid), {}).get(pid)

    def is_harmless(self, pid: str, body: bytes) -> bool:
        """Whether a subscription would neither take the place of a scheduler nor change a framework."""
        info = codec.parse(v0.Call, body).subscribe.framework_info
        known = self._master.frameworks.get(ids.encode(info.id.value))
        if self.stream_of(pid) or (known and known.stream):
            return False
        if known is None:
            return True
        for name in ("driver_token_digest", "principal"):  # The master fills these in.
            if known.info.HasField(name) and not info.HasField(name):
                setattr(info, name, getattr(known.info, name))
        return info == known.info

    def _on_call(self, sender: str, body: bytes) -> None:
        if is_subscription(body):
            self._subscribe_once_linked(sender, body)
        elif len(body) > codec.STEP_BYTES or sender in self._calls.busy:
            self._queue(sender, codec.PROTOBUF.check_in_steps(Call, body), len(body))
        elif steps := self._begin(sender, codec.check(Call, body)):
            self._submit(sender, steps, len(body))

    def _on_old_message(self, kind: type[Message], sender: str, body: bytes) -> None:
        self._queue(sender, as_call(kind, body), len(body))

    def _on_deactivate(self, sender: str, body: bytes) -> None:
        def steps() -> Job:
            message = yield from codec.PROTOBUF.parse_in_steps(internal.DeactivateFrameworkMessage, body)
            framework = self._master.frameworks.get(message.framework_id.SerializeToString())
            if framework and framework.pid == sender:  # A driver that was failed over sends this too, as it aborts.
                subscription.deactivate(self._master, framework)

        self._master.metrics.counts["messages_deactivate_framework"] += 1
        self._submit(sender, steps(), len(body))

    def _submit(self, sender: str, steps: Job, size: int, may_pause: bool = False) -> None:
        """Queue a call's steps. An error in the first step is raised, and a later one is logged.

        With `may_pause`, the connection that is being read is paused if too many of its calls wait.
        """
        try:
            self._calls.check_room(sender, size)
        except UnavailableError as error:
            raise self.abort(sender, error) from None
        if later := self._calls.submit(sender, without_result(steps), size):
            later.add_done_callback(partial(_log_failure, sender))
            if may_pause and self._calls.waiting_bytes[sender] > MAX_READ_AHEAD_BYTES:
                self._transport.pause_reading_until = done = later.get_loop().create_future()
                later.add_done_callback(lambda _: None if done.cancelled() else done.set_result(None))

    def _queue(self, sender: str, reading: Steps[bytes], size: int) -> None:
        """Queue a call that has yet to be read. `reading` checks it, and gives it as an encoded `Call`."""

        def steps() -> Job:
            yield from self._begin(sender, (yield from reading)) or ()

        self._submit(sender, steps(), size, may_pause=True)

    def _begin(self, sender: str, encoded_call: bytes) -> Job | None:
        call = views.SchedulerCall.FromString(encoded_call)
        check_call(call)
        framework = self._caller(sender, call.framework_id)
        if not (self._throttles and (throttle := self._throttles.of(framework.info.principal))):
            return self._perform(sender, framework, call)
        try:
            throttle.submit(partial(self._perform_throttled, sender, call, len(encoded_call)), len(encoded_call))
        except UnavailableError as error:
            raise self.abort(sender, error) from None
        return None

    def _perform_throttled(self, sender: str, call: views.SchedulerCall, size: int) -> None:
        def steps() -> Job:
            yield from self._perform(sender, self._caller(sender, call.framework_id), call) or ()

        try:
            self._submit(sender, steps(), size)
        except (OfferdError, WireError) as error:
            _log_refusal(sender, error)

    def _perform(self, sender: str, framework: Framework, call: views.SchedulerCall) -> Job | None:
        kind = call.type
        if kind == Call.ACCEPT:
            self._drop_feedback_requests(sender, call.accept)
        elif kind == Call.UPDATE_FRAMEWORK:
            return self._update_framework(sender, framework, call)
        elif kind in (Call.ACKNOWLEDGE_OPERATION_STATUS, Call.RECONCILE_OPERATIONS):
            raise UnsupportedError(f"'{Call.Type.Name(kind)}' is not supported by the v0 API")
        return begin_call(self._master, framework, call)

    def _update_framework(self, sender: str, framework: Framework, call: views.SchedulerCall) -> Job:
        self._caller(sender, call.framework_id)
        if call.HasField("update_framework"):
            _set_digest(call.update_framework.framework_info, framework.info.driver_token_digest)
        try:
            yield from begin_call(self._master, framework, call) or ()
        except (InvalidError, ForbiddenError) as error:
            raise self.abort(sender, error) from None

    def _caller(self, sender: str, framework_id: bytes) -> Framework:
        framework = self._master.frameworks.get(framework_id)
        if framework is None:
            raise InvalidError(f"Framework cannot be found: '{ids.text(framework_id)}' must subscribe first")
        if framework.pid != sender:
            raise ForbiddenError(f"Call is not from the scheduler of framework '{ids.text(framework_id)}'")
        if framework.stream is None:  # A driver gets no heartbeats, so it has no other way to learn this.
            raise self.abort(sender, ForbiddenError("Framework disconnected"))
        return framework

    def _drop_feedback_requests(self, sender: str, call: views.SchedulerCall.Accept) -> None:
        if unsupported := [at for at, it in enumerate(call.operations) if it.id and it.type not in _LAUNCHES]:
            self.abort(sender, UnsupportedError(_NO_FEEDBACK))
            for position in reversed(unsupported):
                del call.operations[position]

    def _on_subscription(self, read: Callable[[str, bytes], Steps[_Subscription]], sender: str, body: bytes) -> None:
        # Only libprocess itself needs a token, since other clients read responses.
        needs_token = is_libprocess_itself(cast(Request, self._transport.receiving).headers)
        proof = self._authenticator.proof_of(sender)

        def steps() -> Job:
            call, force = yield from read(sender, body)
            if proof:
                self._check_principal(sender, proof.principal, call.framework_info)
            apply_user_defaults(self._master, call.framework_info)
            parsed = yield from read_subscription(self._master.allocator, call)
            self._subscribe(sender, call, parsed, force, needs_token)

        self._submit(sender, steps(), len(body))

    def _read_subscribe(self, sender: str, body: bytes) -> Steps[_Subscription]:
        call = yield from codec.PROTOBUF.parse_in_steps(v0.Call, body)
        if not call.HasField("subscribe"):
            raise InvalidError("Expecting 'subscribe' to be present")
        if call.framework_id.value != call.subscribe.framework_info.id.value:
            raise InvalidError("'framework_id' differs from 'subscribe.framework_info.id'")
        asked = call.subscribe
        translated = Call.Subscribe(
            framework_info=asked.framework_info,
            suppressed_roles=asked.suppressed_roles,
            offer_constraints=asked.offer_constraints,
        )
        return translated, asked.force

    def _read_register(self, sender: str, body: bytes) -> Steps[_Subscription]:
        info = (yield from codec.PROTOBUF.parse_in_steps(internal.RegisterFrameworkMessage, body)).framework
        if info.id.value:
            raise self.abort(sender, InvalidError("Registering with 'id' already set"))
        return Call.Subscribe(framework_info=info), False

    def _read_reregister(self, sender: str, body: bytes) -> Steps[_Subscription]:
        message = yield from codec.PROTOBUF.parse_in_steps(internal.ReregisterFrameworkMessage, body)
        if not message.framework.id.value:
            raise self.abort(sender, InvalidError("Re-registering without an 'id'"))
        return Call.Subscribe(framework_info=message.framework), message.failover

    def _subscribe(self, pid: str, call: Call.Subscribe, parsed: Parsed, force: bool, needs_token: bool) -> None:
        master, info = self._master, call.framework_info
        self._transport.watch(pid, self._on_exit)
        streams = self._streams.setdefault(address_of(pid), {})
        framework_id = ids.encode(info.id.value)
        if (current := streams.get(pid)) and current.framework_id != framework_id:
            if info.id.value:  # An error would abort the framework that is there.
                raise InvalidError(f"{pid} is already the scheduler of '{ids.text(current.framework_id)}'")
            master.tell(pid, current.registered_message())  # A driver retries until it has the answer.
            return
        known = master.frameworks.get(framework_id)
        resuming = False
        if known and not known.recovered and not force:
            if known.pid != pid:  # This scheduler was cut off, and another has taken its place.
                raise self.abort(pid, ForbiddenError(FAILED_OVER))
            resuming = True
        _set_digest(info, self.tokens.digest_for(pid) if needs_token else b"")
        token_field = self.tokens.field_for(pid) if needs_token else b""
        stream = streams[pid] = DriverStream(master, pid, token_field, resuming, self._on_close)
        if not subscription.subscribe(master, call, stream, parsed, pid) and current:
            streams[pid] = current

    def _check_principal(self, pid: str, principal: str, info: pb.FrameworkInfo) -> None:
        if not info.HasField("principal"):
            info.principal = principal
        elif info.principal != principal:
            mismatch = f"Framework principal '{info.principal}' does not match authenticated principal '{principal}'"
            raise self.abort(pid, ForbiddenError(mismatch))

    def abort(self, pid: str, error: OfferdError) -> OfferdError:
        self._master.tell(pid, internal.FrameworkErrorMessage(message=str(error)))
        return error

    def _on_close(self, stream: DriverStream) -> None:
        streams = self._streams.get(address_of(stream.pid), {})
        if streams.get(stream.pid) is stream:
            del streams[stream.pid]
            if stream.framework_id:  # A refused scheduler may try again, but one that has left starts afresh.
                self._authenticator.forget(stream.pid)

    def _on_exit(self, address: str) -> None:
        for stream in self._streams.pop(address).values():
            self._master.backlog.in_order(stream.pid, self._disconnect(stream))

    def _disconnect(self, stream: DriverStream) -> Job:
        """Disconnect a framework. This is queued as a job, so it comes after the calls that the driver sent earlier."""
        framework = self._master.frameworks.get(stream.framework_id)
        if framework and framework.stream is stream:
            self.abort(stream.pid, ForbiddenError("Framework disconnected"))  # In case only the link has died.
            subscription.disconnect(self._master, framework)
        yield from ()


def _log_failure(sender: str, call: asyncio.Future[None]) -> None:
    if error := call.exception():
        _log_refusal(sender, error)


def _log_refusal(sender: str, error: BaseException) -> None:
    log.warning("refused a call", sender=sender, reason=str(error))


def _set_digest(info: pb.FrameworkInfo, digest: bytes) -> None:
    if digest:
        info.driver_token_digest = digest
    else:
        info.ClearField("driver_token_digest")
