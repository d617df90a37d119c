"""Audits HTTP requests: each change and each refusal gets one line, once its outcome is known."""

import inspect
from collections.abc import Awaitable
from http import HTTPStatus

import structlog

from offerd.model.access.audit import Event, audit
from offerd.model.errors import ForbiddenError, OfferdError
from offerd.net.callers import Caller, Peer
from offerd.net.http import Answer, Handler, HttpError, Request, Response, Takeover
from offerd.wire.errors import WireError

_KILLS = ("KILL_", "TEARDOWN", "POST /teardown", "POST /offerd/kill", "POST /offerd/jobs/cancel")
_ENTRIES = ("LAUNCH_NESTED_", "ATTACH_")
_WAITS = "WAIT_"  # These need the right to change, and change nothing.

log = structlog.get_logger()


def describe(caller: Caller, **fields: object) -> None:
    """Add to what the audit log will say of the caller's present request. No field may hold a secret."""
    caller.peer.audited.update(fields)


def who(caller: Caller) -> dict[str, object]:
    known = {"principal": caller.principal, "claimed": caller.claimed, "ip": caller.peer.ip, "uid": caller.peer.uid}
    return {name: value for name, value in known.items() if value is not None}


def audited(handler: Handler, request: Request) -> Answer:
    request.peer.audited = {}
    try:
        answer = handler(request)
    except (OfferdError, WireError) as error:
        record(request, error)
        raise
    if isinstance(answer, Response | Takeover):
        record(request)
        return answer

    def on_lost(peer: Peer) -> None:
        """A change goes on when its caller hangs up, so hanging up must not keep it out of the log."""
        describe(request.caller, note="the caller hung up before the outcome was known")
        record(request)
        if inspect.iscoroutine(answer) and inspect.getcoroutinestate(answer) == inspect.CORO_CREATED:
            answer.close()

    async def later(answer: Awaitable[Response | Takeover]) -> Response | Takeover:
        try:
            response = await answer
        except (OfferdError, WireError) as error:
            request.peer.on_lost.remove(on_lost)
            record(request, error)
            raise
        request.peer.on_lost.remove(on_lost)
        record(request)
        return response

    request.peer.on_lost.append(on_lost)
    return later(answer)


def record(request: Request, error: Exception | None = None) -> None:
    """Write the request's line, if it was refused or asked for a change."""
    is_refused = is_refusal(error)
    if not (is_refused or (request.peer.is_writing and not request.caller.executor)):
        return
    fields = who(request.caller) | request.peer.audited
    action = str(fields.pop("call", None) or f"{request.method.decode()} {request.path}")
    if is_refused:
        log.warning("refused a request", path=request.path, **who(request.caller), reason=str(error))
    if error:
        audit("refused" if is_refused else "failed", action, **fields, reason=str(error))
    elif not action.startswith(_WAITS):
        audit(_event_of(action), action, **fields)


def is_refusal(error: Exception | None) -> bool:
    if isinstance(error, HttpError):
        return error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    return isinstance(error, ForbiddenError)


def _event_of(action: str) -> Event:
    return "killed" if action.startswith(_KILLS) else "entered" if action.startswith(_ENTRIES) else "changed"
