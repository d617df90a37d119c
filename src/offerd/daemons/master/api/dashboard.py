"""The dashboard's page and its files. They hold no data, so anyone may load them."""

from functools import cache
from importlib.resources import files

from offerd.daemons.master.api.listings import READS
from offerd.model.errors import NotFoundError
from offerd.net.http import Request, Response
from offerd.net.server.router import Router

FILES_PATH = "/offerd/web"

_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
# Trusted Types with no policy leave a script no way to turn text into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "same-origin", "Cache-Control": "no-cache"}


def add_dashboard(router: Router) -> None:
    router.add("", _page, (*READS, "POST", "PUT", "DELETE"))  # The page gets every path that has no route.
    router.add(FILES_PATH, _file, READS)


def _page(request: Request) -> Response:
    if request.path != "/" or request.method.decode() not in READS:
        raise NotFoundError(f"No endpoint at {request.path!r}")
    return _responses()["index.html"]


def _file(request: Request) -> Response:
    if (response := _responses().get(request.path.removeprefix(f"{FILES_PATH}/"))) is None:
        raise NotFoundError(f"No file at {request.path!r}")
    return response


@cache
def _responses() -> dict[str, Response]:
    kinds = {file: _TYPES.get(file.name.rpartition(".")[2]) for file in (files("offerd") / "web").iterdir()}
    return {file.name: Response(200, file.read_bytes(), kind, _HEADERS) for file, kind in kinds.items() if kind}
