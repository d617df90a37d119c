"""/offerd/jobs: the master authenticates and audits each call, and the jobs framework authorizes and answers it."""

import weakref
from collections.abc import Callable
from functools import partial

import msgspec

from offerd.daemons.audit import describe
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.dashboard import PRIVATE
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.jobs.channel import Config
from offerd.daemons.master.jobs.process import JobsProcess
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.views.operator import encode_agent
from offerd.master.views.snapshot import current_listing
from offerd.model.access.evaluator import Permits
from offerd.model.errors import UnsupportedError
from offerd.net.callers import Realm
from offerd.net.http import HttpError, Request, Response
from offerd.wire.codec import JSON
from offerd.wire.steps import Job

PATH = "/offerd/jobs"

_METHODS = ("GET", "HEAD", "POST")
_STARTS_NO_TASK = ("/cancel", "/remove")


def add_jobs(master: Master, shell: Shell, flags: MasterFlags, access: MasterAccess, leader_node: str | None) -> None:
    """Run the jobs framework for this term, and serve its API."""
    if not flags.jobs:
        shell.router.add(PATH, _refuse, _METHODS)
        return
    has_certificate = flags.tls_cert_file and flags.tls_key_file
    config = Config(
        str(flags.work_dir),
        shell.own_url,
        access.evaluator.delegate_secret,
        (str(flags.tls_cert_file), str(flags.tls_key_file)) if has_certificate else None,
        flags.zk,
        flags.zk_session_timeout,
        leader_node,
        "ERROR" if flags.quiet else flags.logging_level,
        flags.log_format,
    )
    process = JobsProcess(shell.turn, config, partial(_list_agents, master))
    shell.run_for_term(process.keep_running())
    shell.router.add(PATH, _JobsApi(process, access).serve, _METHODS)


class _JobsApi:
    def __init__(self, process: JobsProcess, access: MasterAccess) -> None:
        self._process, self._access = process, access
        self._claims: weakref.WeakKeyDictionary[Permits, bytes] = weakref.WeakKeyDictionary()

    async def serve(self, request: Request) -> Response:
        caller, is_change = request.caller, request.method == b"POST"
        path = "/".join(filter(None, request.path.split("/"))).partition(PATH[1:])[2]
        if is_change and path not in _STARTS_NO_TASK:
            self._access.authenticator.require(caller, Realm.SCHEDULER)
        if (permits := self._access.evaluator.permits(caller.principal)) not in self._claims:
            self._claims[permits] = msgspec.json.encode(permits.claims())
        given = request.body if is_change else msgspec.json.encode(request.query)
        reply = await self._process.call(
            is_change, path, given, self._claims[permits], self._access.shows_commands(caller)
        )
        describe(caller, subject=reply.subject or None)
        if reply.status != 200:
            raise HttpError(reply.status, reply.body.decode())
        return Response(200, reply.body, JSON.value, PRIVATE)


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
