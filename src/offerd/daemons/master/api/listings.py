"""The paged lists under /offerd/, which the dashboard and the command line read."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import msgspec

import offerd
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.operator import when_durable
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.views.paged import agents, frameworks, roles, tasks
from offerd.master.views.paged.overview import UsageHistory, overview
from offerd.model.errors import InvalidError
from offerd.model.listings.query import Query
from offerd.net.http import Answer, Request, Response
from offerd.wire.codec import JSON

READS = ("GET", "HEAD")
PRIVATE = {"Cache-Control": "no-store", "Cross-Origin-Resource-Policy": "same-origin"}

Read: TypeAlias = Callable[[Master, dict[str, str]], object]


def add_listings(master: Master, shell: Shell, flags: MasterFlags, access: MasterAccess) -> None:
    history, about = UsageHistory(master), {"cluster": flags.cluster, "version": offerd.__version__}
    reads: dict[str, Read] = {
        "overview": lambda seen, fields: overview(seen, about),
        "history": lambda seen, fields: history.since(_seconds(fields.get("seconds", "3600"))),
        "tasks": lambda seen, fields: tasks.tasks(seen, Query.of(fields)),
        "task": lambda seen, fields: tasks.task(seen, one(fields)),
        "agents": lambda seen, fields: agents.agents(seen, Query.of(fields)),
        "agent": lambda seen, fields: agents.agent(seen, one(fields)),
        "agent-map": lambda seen, fields: agents.agent_map(
            seen, Query.of(fields), fields.get("resource", "cpus"), fields.get("group", "")
        ),
        "frameworks": lambda seen, fields: frameworks.frameworks(seen, Query.of(fields)),
        "framework": lambda seen, fields: frameworks.framework(seen, one(fields)),
        "offers": lambda seen, fields: frameworks.offers(seen, Query.of(fields)),
        "requests": lambda seen, fields: frameworks.requests(seen, Query.of(fields)),
        "roles": lambda seen, fields: roles.roles(seen, Query.of(fields)),
    }
    for name, read in reads.items():
        shell.router.add(f"/offerd/{name}", partial(_answer, master, shell, access, read), READS)


def one(fields: dict[str, str]) -> Query:
    if not fields.get("id"):
        raise InvalidError("Missing 'id' query parameter")
    return Query.of(fields)


def _answer(master: Master, shell: Shell, access: MasterAccess, read: Read, request: Request) -> Answer:
    value = read(access.view(master, request.caller), request.query)
    body = value if isinstance(value, Iterator) else msgspec.json.encode(value)
    return when_durable(shell, Response(200, body, JSON.value, PRIVATE))


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InvalidError(f"'seconds' must be a number from 0 up, and not {text!r}")
    return seconds
