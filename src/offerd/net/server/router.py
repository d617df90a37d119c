"""Which handler a request goes to."""

from collections.abc import Callable, Collection
from urllib.parse import unquote

from msgspec import Struct

from offerd.model.errors import NotFoundError, UnavailableError
from offerd.model.phrases import NO_ENDPOINT
from offerd.net.http import ACCEPTED, Answer, Handler, HttpError, Request
from offerd.net.server.bodies import unpack
from offerd.wire.cache import BoundedCache

# Mesos answers these as it does a GET. HAProxy checks health with OPTIONS.
READ = ("GET", "HEAD", "OPTIONS", "POST")
POST = ("POST",)


class Route(Struct, frozen=True):
    handler: Handler
    methods: tuple[bytes, ...]


class Router:
    """As in Mesos, a route matches every path below it, with or without the daemon's name in front."""

    def __init__(
        self, actor: str, libprocess: Handler, guard: Callable[[str, Handler], Handler] = lambda path, handler: handler
    ) -> None:
        """`guard` is given each route, and returns the handler that first sees whether the caller may use it."""
        self._prefix, self._guard = f"/{actor}", guard
        self._matches = BoundedCache(self._match)
        self.start_over(libprocess)

    def start_over(self, libprocess: Handler, may_answer: Callable[[], bool] | None = None) -> None:
        """Forget every route, as a master does when it wins or loses the lead."""
        self._libprocess, self._may_answer = libprocess, may_answer
        self._routes: dict[str, Route] = {}
        self._matches.clear()

    def add(self, path: str, handler: Handler, methods: Collection[str] = READ) -> None:
        self._routes[path] = Route(self._guard(path, handler), tuple(method.encode() for method in methods))
        self._matches.clear()

    def __call__(self, request: Request) -> Answer:
        if self._may_answer and not self._may_answer():
            raise UnavailableError("No leader elected: this master has lost its lead")
        if request.is_message:
            return self._libprocess(request)
        if request.authorize_only:
            return ACCEPTED
        route = self._matches[request.target.partition(b"?")[0]]
        if request.method not in route.methods:
            allowed = ", ".join(sorted(method.decode() for method in route.methods))
            raise HttpError(405, f"Expecting one of {allowed}, but received {request.method.decode()}", Allow=allowed)
        if b"content-encoding" in request.headers:  # Only here, so that requests that wait their turn stay small.
            unpack(request)
        return route.handler(request)

    def _match(self, encoded_path: bytes) -> Route:
        asked = unquote(encoded_path.decode(errors="replace"))
        path = "".join(f"/{part}" for part in asked.split("/") if part)
        if path.startswith(self._prefix + "/"):
            path = path.removeprefix(self._prefix)
        matching = [known for known in self._routes if f"{path}/".startswith(f"{known}/")]
        if not matching:
            raise NotFoundError(f"{NO_ENDPOINT} {asked!r}")
        return self._routes[max(matching, key=len)]
