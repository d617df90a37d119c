"""The dashboard's page and files, and the paged lists under /offerd/ that it and the command line read."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.resources import files
from typing import TypeAlias

import msgspec

import offerd
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.handling import PRIVATE, READS, query_by_id, when_durable
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.views.paged import agents, frameworks, tasks, waiting
from offerd.master.views.paged.overview import overview
from offerd.master.views.paged.roles import roles
from offerd.master.views.paged.timeline import Timeline
from offerd.master.views.usage import usage, usage_csv
from offerd.model import parsers
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.listings.query import Query
from offerd.model.phrases import NO_ENDPOINT
from offerd.net.http import Answer, Request, Response
from offerd.wire.codec import JSON

Read: TypeAlias = Callable[[Master, dict[str, str]], object]

FILES_PATH = "/offerd/web"

_CHART_LIBRARY = "django/static/chartkick/Chart.bundle.js"  # Chart.js, in the package `chartkick`.
_CSV = "text/csv; charset=utf-8"
_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
# Trusted Types with no policy leave a script no way to turn text into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"X-Frame-Options": "DENY", "Referrer-Policy": "same-origin", "Cache-Control": "no-cache"}


def add_dashboard(master: Master, shell: Shell, flags: MasterFlags, access: MasterAccess) -> None:
    timeline, about = Timeline(master), {"cluster": flags.cluster, "version": offerd.__version__}
    reads: dict[str, Read] = {
        "overview": lambda master, fields: overview(master, about),
        "history": lambda master, fields: timeline.since(_seconds(fields.get("seconds", "3600"))),
        "tasks": lambda master, fields: tasks.tasks(master, Query.of(fields)),
        "task": lambda master, fields: tasks.task(master, query_by_id(fields)),
        "agents": lambda master, fields: agents.agents(master, Query.of(fields)),
        "agent": lambda master, fields: agents.agent(master, query_by_id(fields)),
        "agent-map": lambda master, fields: agents.agent_map(
            master, Query.of(fields), fields.get("resource", "cpus"), fields.get("group", "")
        ),
        "frameworks": lambda master, fields: frameworks.frameworks(master, Query.of(fields)),
        "framework": lambda master, fields: frameworks.framework(master, query_by_id(fields)),
        "offers": lambda master, fields: frameworks.offers(master, Query.of(fields)),
        "offer-holders": lambda master, fields: frameworks.offer_holders(master, Query.of(fields)),
        "requests": lambda master, fields: waiting.requests(master, Query.of(fields)),
        "roles": lambda master, fields: roles(master, Query.of(fields)),
        "usage": usage,
    }
    for name, read in reads.items():
        shell.router.add(f"/offerd/{name}", partial(_answer, master, shell, access, read), READS)
    shell.router.add("/offerd/usage.csv", partial(_answer, master, shell, access, usage_csv, kind=_CSV), READS)
    # After a failover, the page finds the leader by loading an image from each master, of which more may start.
    images = "*" if flags.zk else "'self'"
    # The page and its files hold no data, so anyone may load them. The page gets every path that has no route.
    shell.router.add("", partial(_page, images), (*READS, "POST", "PUT", "DELETE"))
    shell.router.add(FILES_PATH, partial(_file, images), READS)


def _answer(
    master: Master, shell: Shell, access: MasterAccess, read: Read, request: Request, kind: str = JSON.value
) -> Answer:
    value = read(access.view(master, request.caller), request.query)
    body = value if isinstance(value, Iterator) else msgspec.json.encode(value)
    return when_durable(shell, Response(200, body, kind, PRIVATE))


def _seconds(text: str) -> float:
    try:
        return parsers.number()(text)
    except ValueError:
        raise InvalidError(f"'seconds' must be a number from 0 up, and not {text!r}") from None


def _page(images: str, request: Request) -> Response:
    if request.path != "/" or request.method.decode() not in READS:
        raise NotFoundError(f"{NO_ENDPOINT} {request.path!r}")
    return _responses(images)["index.html"]


def _file(images: str, request: Request) -> Response:
    if (response := _responses(images).get(request.path.removeprefix(f"{FILES_PATH}/"))) is None:
        raise NotFoundError(f"No file at {request.path!r}")
    is_known = response.headers["ETag"].encode() in request.headers.get(b"if-none-match", b"")
    return Response(304, b"", headers=response.headers) if is_known else response


@cache
def _responses(images: str) -> dict[str, Response]:
    """`images` is where the page may load images from."""
    responses, headers = {}, _HEADERS | {"Content-Security-Policy": f"{_POLICY}; img-src {images}"}
    for file in (*(files("offerd") / "web").iterdir(), files("chartkick") / _CHART_LIBRARY):
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            body = file.read_bytes()
            tag = f'"{hashlib.sha256(body).hexdigest()[:24]}"'
            responses[file.name] = Response(200, body, kind, headers | {"ETag": tag})
    return responses
