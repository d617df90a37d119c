"""v0 schedulers. A pid stands where v1 has a stream's ID, and a lost link where it has a closed stream.

A driver aborts on any error that it is sent, so most bad calls are only logged, as in Mesos.
"""

from functools import partial
from typing import cast

import structlog
from google.protobuf.message import DecodeError, Message

from offerd.daemons.master.v0 import old_messages
from offerd.daemons.master.v0.stream import DriverStream
from offerd.master import frameworks
from offerd.master.calls import check_call, handle_call
from offerd.master.records import Framework
from offerd.master.state import Master
from offerd.model.errors import ForbiddenError, InvalidError, OfferdError, UnavailableError, UnsupportedError
from offerd.model.services import address_of
from offerd.model.throttles import Throttles
from offerd.net.cram_md5 import Authenticator
from offerd.net.driver_tokens import DriverTokens
from offerd.net.http import Request, is_libprocess_itself
from offerd.net.libprocess import Post, by_full_name
from offerd.net.link import MessageHandler
from offerd.wire import codec, ids
from offerd.wire.errors import WireError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import v0_pb2 as v0
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call

CALL = "mesos.scheduler.Call"
_LAUNCHES = (pb.Offer.Operation.LAUNCH, pb.Offer.Operation.LAUNCH_GROUP)
_NO_FEEDBACK = (
    "The 'id' field was set in an offer operation, but operation feedback is not supported for the SchedulerDriver "
    "API; use the HTTP scheduler API for it"
)

log = structlog.get_logger()


def is_subscription(call: bytes) -> bool:
    try:
        return v0.Call.FromString(call).type == Call.SUBSCRIBE
    except DecodeError as error:
        raise WireError(f"Failed to parse protobuf as {CALL}: {error}") from None


class Schedulers:
    def __init__(self, master: Master, post: Post, authenticator: Authenticator, throttles: Throttles | None) -> None:
        self._master, self._post = master, post
        self._authenticator, self._throttles = authenticator, throttles
        self.tokens = DriverTokens()
        self._streams: dict[str, dict[str, DriverStream]] = {}  # The open ones, by address and then pid.
        self._subscribe_once_linked = post.once_linked(self._on_subscribe)

    def handlers(self) -> dict[str, MessageHandler]:
        by_kind: dict[type[Message], MessageHandler] = {
            internal.RegisterFrameworkMessage: self._post.once_linked(self._on_register),
            internal.ReregisterFrameworkMessage: self._post.once_linked(self._on_reregister),
            internal.DeactivateFrameworkMessage: self._on_deactivate,
            **{kind: partial(self._on_old_message, kind) for kind in old_messages.TRANSLATIONS},
        }
        return {CALL: self._on_call} | by_full_name(by_kind)

    def stream_of(self, pid: str) -> DriverStream | None:
        """If it is subscribed."""
        return self._streams.get(address_of(pid), {}).get(pid)

    def harms_nobody(self, pid: str, body: bytes) -> bool:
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
        else:
            self._handle(sender, codec.check(Call, body))

    def _on_old_message(self, kind: type[Message], sender: str, body: bytes) -> None:
        self._handle(sender, old_messages.as_call(kind, body))

    def _on_deactivate(self, sender: str, body: bytes) -> None:
        self._master.counts["messages_deactivate_framework"] += 1
        framework_id = codec.parse(internal.DeactivateFrameworkMessage, body).framework_id.SerializeToString()
        framework = self._master.frameworks.get(framework_id)
        if framework and framework.pid == sender:  # A driver that was failed over sends this too, as it aborts.
            frameworks.deactivate(self._master, framework)

    def _handle(self, sender: str, encoded_call: bytes) -> None:
        call = views.SchedulerCall.FromString(encoded_call)
        check_call(call)
        framework = self._caller(sender, call.framework_id)
        if self._throttles and (throttle := self._throttles.of(framework.info.principal)):
            try:
                throttle.submit(partial(self._perform_in_turn, sender, call), len(encoded_call))
            except UnavailableError as error:
                raise self.abort(sender, error) from None
        else:
            self._perform(sender, framework, call)

    def _perform_in_turn(self, sender: str, call: views.SchedulerCall) -> None:
        try:
            self._perform(sender, self._caller(sender, call.framework_id), call)
        except (OfferdError, WireError) as error:
            log.warning("refused a call", sender=sender, reason=str(error))

    def _perform(self, sender: str, framework: Framework, call: views.SchedulerCall) -> None:
        kind = call.type
        if kind == Call.ACCEPT:
            self._drop_feedback_requests(sender, call.accept)
        elif kind == Call.UPDATE_FRAMEWORK:
            _set_digest(call.update_framework.framework_info, framework.info.driver_token_digest)
        elif kind in (Call.ACKNOWLEDGE_OPERATION_STATUS, Call.RECONCILE_OPERATIONS):
            raise UnsupportedError(f"'{Call.Type.Name(kind)}' is not supported by the v0 API")
        try:
            handle_call(self._master, framework, call)
        except (InvalidError, ForbiddenError) as error:
            if kind == Call.UPDATE_FRAMEWORK:
                self.abort(sender, error)
            raise

    def _caller(self, sender: str, framework_id: bytes) -> Framework:
        framework = self._master.frameworks.get(framework_id)
        if framework is None:
            raise InvalidError(f"Framework cannot be found: '{ids.text(framework_id)}' must subscribe first")
        if framework.pid != sender:
            raise ForbiddenError(f"Call is not from the scheduler of framework '{ids.text(framework_id)}'")
        if framework.stream is None:  # Without heartbeats, it has no other way to learn that.
            raise self.abort(sender, ForbiddenError("Framework disconnected"))
        return framework

    def _drop_feedback_requests(self, sender: str, call: views.SchedulerCall.Accept) -> None:
        for position in reversed([at for at, it in enumerate(call.operations) if it.id and it.type not in _LAUNCHES]):
            del call.operations[position]
            self.abort(sender, UnsupportedError(_NO_FEEDBACK))

    def _on_subscribe(self, sender: str, body: bytes) -> None:
        call = codec.parse(v0.Call, body)
        if not call.HasField("subscribe"):
            raise InvalidError("Expecting 'subscribe' to be present")
        if call.framework_id.value != call.subscribe.framework_info.id.value:
            raise InvalidError("'framework_id' differs from 'subscribe.framework_info.id'")
        asked = call.subscribe
        subscription = Call.Subscribe(
            framework_info=asked.framework_info,
            suppressed_roles=asked.suppressed_roles,
            offer_constraints=asked.offer_constraints,
        )
        self._subscribe(sender, subscription, asked.force)

    def _on_register(self, sender: str, body: bytes) -> None:
        info = codec.parse(internal.RegisterFrameworkMessage, body).framework
        if info.id.value:
            raise self.abort(sender, InvalidError("Registering with 'id' already set"))
        self._subscribe(sender, Call.Subscribe(framework_info=info), force=False)

    def _on_reregister(self, sender: str, body: bytes) -> None:
        message = codec.parse(internal.ReregisterFrameworkMessage, body)
        if not message.framework.id.value:
            raise self.abort(sender, InvalidError("Re-registering without an 'id'"))
        self._subscribe(sender, Call.Subscribe(framework_info=message.framework), message.failover)

    def _subscribe(self, pid: str, call: Call.Subscribe, force: bool) -> None:
        master, info = self._master, call.framework_info
        self._check_principal(pid, info)
        self._post.watch(pid, self._on_exit)
        streams = self._streams.setdefault(address_of(pid), {})
        framework_id = ids.encode(info.id.value)
        if (current := streams.get(pid)) and current.framework_id != framework_id:
            if info.id.value:  # An error would abort the framework that is there.
                raise InvalidError(f"{pid} is already the scheduler of '{ids.text(current.framework_id)}'")
            master.tell(pid, current.welcome())  # A driver retries until it has the answer.
            return
        known = master.frameworks.get(framework_id)
        resuming = False
        if known and not known.recovered and not force:
            if known.pid != pid:  # It was cut off, and another scheduler has taken its place.
                raise self.abort(pid, ForbiddenError("Framework failed over"))
            resuming = True
        needs_token = is_libprocess_itself(cast(Request, self._post.receiving).headers)  # Others wait for responses.
        _set_digest(info, self.tokens.digest_for(pid) if needs_token else b"")
        token_field = self.tokens.field_for(pid) if needs_token else b""
        stream = streams[pid] = DriverStream(master, pid, token_field, resuming, self._on_close)
        if not frameworks.subscribe(master, call, stream, pid) and current:
            streams[pid] = current

    def _check_principal(self, pid: str, info: pb.FrameworkInfo) -> None:
        if (proof := self._authenticator.proof_of(pid)) is None:
            return
        principal = proof.principal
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
        for pid, stream in self._streams.pop(address).items():
            self.abort(pid, ForbiddenError("Framework disconnected"))  # In case only the link has died.
            frameworks.disconnect(self._master, self._master.frameworks[stream.framework_id])


def _set_digest(info: pb.FrameworkInfo, digest: bytes) -> None:
    if digest:
        info.driver_token_digest = digest
    else:
        info.ClearField("driver_token_digest")
