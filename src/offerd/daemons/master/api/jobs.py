"""/offerd/jobs: the master authenticates and audits each call, and the jobs framework authorizes and answers it."""

from collections.abc import Callable
from functools import partial

import msgspec

from offerd.daemons.audit import describe
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.handling import PRIVATE
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.jobs.channel import Config
from offerd.daemons.master.jobs.process import JobsProcess
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.tasks.kills import kill_for
from offerd.master.views.operator import encode_agent
from offerd.master.views.snapshot import current_listing
from offerd.model.access.acls import Rule, Rules
from offerd.model.access.evaluator import Permits
from offerd.model.errors import UnsupportedError
from offerd.net.auth.sessions import KEY_HEADER
from offerd.net.callers import Realm
from offerd.net.http import HttpError, Request, Response
from offerd.wire.cache import BoundedCache, no_size
from offerd.wire.codec import JSON
from offerd.wire.steps import Job

PATH = "/offerd/jobs"
# The framework needs the agents to be back, and its start would take CPU time from their return.
DELAY_PER_AGENT_SECONDS, LONGEST_DELAY_SECONDS = 0.0002, 1.0

_METHODS = ("GET", "HEAD", "POST")
_STARTS_NO_TASK = ("/cancel", "/remove")
_NO_SANDBOXES = Rules({"access_sandboxes": [Rule(None, (), allows=False)]}, permissive=True)


def add_jobs(
    master: Master, shell: Shell, flags: MasterFlags, access: MasterAccess, leader_node: str | None
) -> JobsProcess | None:
    """Run the jobs framework for this term, and serve its API."""
    if not flags.jobs:
        shell.router.add(PATH, _refuse, _METHODS)
        return None
    cert_file, key_file = flags.tls_cert_file, flags.tls_key_file
    config = Config(
        bytes(flags.work_dir),
        shell.own_url,
        access.evaluator.delegate_secret,
        (bytes(cert_file), bytes(key_file)) if cert_file and key_file else None,
        flags.zk,
        flags.zk_session_timeout,
        leader_node,
        "ERROR" if flags.quiet else flags.logging_level,
        flags.log_format,
    )
    process = JobsProcess(shell.turn, config, partial(_list_agents, master), partial(kill_for, master))
    delay = min(len(master.agents.recovered) * DELAY_PER_AGENT_SECONDS, LONGEST_DELAY_SECONDS)
    shell.run_for_term(process.keep_running(delay))
    shell.router.add(PATH, _JobsApi(process, access).serve, _METHODS)
    return process


class _JobsApi:
    def __init__(self, process: JobsProcess, access: MasterAccess) -> None:
        self._process, self._access = process, access
        self._claims: BoundedCache[tuple[Permits, bool], bytes] = BoundedCache(
            lambda key: _claims_of(*key), size=no_size
        )

    async def serve(self, request: Request) -> Response:
        caller, is_change = request.caller, request.method == b"POST"
        path = "/".join(filter(None, request.path.split("/"))).partition(PATH[1:])[2]
        if is_change and path not in _STARTS_NO_TASK:
            self._access.authenticator.require(caller, Realm.SCHEDULER)
        given = request.body if is_change else msgspec.json.encode(request.query)
        claims = self._claims[self._access.evaluator.permits(caller.principal), self._access.shows_commands(caller)]
        may_wait = is_change or KEY_HEADER not in request.headers  # The dashboard says why it waits, and asks again.
        reply = await self._process.call(is_change, path, given, claims, may_wait=may_wait)
        describe(caller, subject=reply.subject or None)
        if reply.status != 200:
            raise HttpError(reply.status, reply.body.decode())
        return Response(200, reply.body, JSON.value, PRIVATE)


def _claims_of(permits: Permits, shows_commands: bool) -> bytes:
    """Opening the state to monitors does not open the settings of jobs, which are as private as their sandboxes."""
    claims = permits.claims()
    return msgspec.json.encode(claims if shows_commands else claims | {"acls": [*claims["acls"], _NO_SANDBOXES]})


def _refuse(request: Request) -> Response:
    raise UnsupportedError("This master was started with --no-jobs, so it has no jobs, services or schedules.")


def _list_agents(master: Master, answer: Callable[[list[bytes]], None]) -> None:
    def steps() -> Job:
        listed = []
        for agent in list(master.agents.values()):
            if master.agents.get(agent.id) is agent:
                listed.append(encode_agent(current_listing(master, agent)))
            yield None
        answer(listed)

    master.backlog.add(steps())
