"""What a master answers while it does not lead."""

import re
import time
from urllib.parse import quote

import structlog

from offerd.daemons.common_routes import add_common_routes, legacy_json, metrics_json
from offerd.daemons.prometheus import scrape
from offerd.daemons.shell import Shell
from offerd.master.views.metrics import election_metrics
from offerd.model.errors import NotFoundError, UnavailableError
from offerd.model.metrics import Samples
from offerd.net.http import ACCEPTED, Request, Response
from offerd.wire.proto import mesos_pb2 as pb

_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")
_URL_PUNCTUATION = "!#$%&'()*+,/:;=?@[]"
_AGENT = re.compile(rb"egisterSlaveMessage|slave\([0-9]+\)@")

log = structlog.get_logger()


class Standby:
    def __init__(self, shell: Shell) -> None:
        self._shell, self._started = shell, time.monotonic()
        self.leader: pb.MasterInfo | None = None

    def take_the_port(self) -> None:
        router = self._shell.router
        router.start_over(self._ignore)
        router.add("", self._pass_on, _METHODS)
        router.add("/redirect", lambda request: self._redirect(""))
        router.add("/metrics/snapshot", lambda request: legacy_json(request, metrics_json(self._metrics())))
        router.add("/metrics", lambda request: scrape(self._metrics()))
        add_common_routes(self._shell)

    def _ignore(self, request: Request) -> Response:
        """Drop a libprocess message, and close the connection if an agent sent it.

        An agent that is cut off tries again soon, whereas one that is ignored backs off for up to a minute. A
        scheduler's driver tries again either way, but never reopens its link.
        """
        sender = request.headers.get(b"libprocess-from") or request.headers.get(b"user-agent", b"")
        asks_for = request.body if request.target.endswith(b".AuthenticateMessage") else b""
        if _AGENT.search(request.target + sender + asks_for):
            self._shell.loop.call_soon(request.transport.close)
        else:
            reason = "This master does not lead"
            log.warning(
                "refused a message", message=request.path, sender=sender.decode(errors="replace"), reason=reason
            )
        return ACCEPTED

    def _metrics(self) -> Samples:
        return election_metrics(False, time.monotonic() - self._started)

    def _pass_on(self, request: Request) -> Response:
        if not request.target.startswith(b"/"):  # Anything else would become part of the leader's address.
            raise NotFoundError(f"No endpoint at {request.path!r}")
        return self._redirect(quote(request.target, _URL_PUNCTUATION))

    def _redirect(self, target: str) -> Response:
        leader = self.leader
        if not leader or leader.pid == self._shell.pid:  # The node of an earlier run or term has yet to expire.
            raise UnavailableError("No leader elected")
        host = quote(leader.hostname or leader.address.ip, "")
        return Response(307, headers={"Location": f"//{host}:{leader.port}{target}"})
