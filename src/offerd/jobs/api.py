"""The HTTP API under /offerd/jobs, as tables from a path to its handler. Each handler's argument is its input's type.

A read takes its input from the query, and a change from a JSON body.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from offerd.client.jobs.definitions import BatchJob, Manifest
from offerd.jobs.access import Caller
from offerd.jobs.core import JobsCore
from offerd.jobs.uploads import uploads_of_jobs
from offerd.jobs.views import Views
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.listings.jobs import (
    MAX_PAGE,
    MAX_WAIT_SECONDS,
    AttemptPage,
    AttemptState,
    JobRecord,
    JobState,
    ScheduleRecord,
)
from offerd.model.phrases import NO_ENDPOINT
from offerd.wire.steps import Steps

_Limit = Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class Input(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    account: str = ""  # The Unix user that the caller's tasks are to run as.


class _Named(Input):
    name: str  # A job is named by its ID, or by its name.


class _JobsQuery(Input):
    limit: _Limit = 100
    before: int | None = None
    state: str = ""  # Several are joined by commas.
    user: str | None = None
    search: str = ""  # An ID, or a part of a name, a user or a role.
    after: str = ""  # Only the jobs that wait for this one.
    needed_by: str = ""  # Only the jobs that this one waits for.
    offset: _Count = 0
    sort: Literal["latest", "failures"] = "latest"


class JobQuery(_Named):
    """The shell holds the answer back until the job has ended, or for `wait` seconds."""

    wait: Annotated[float, msgspec.Meta(ge=0, le=MAX_WAIT_SECONDS)] = 0


class _AttemptsQuery(Input):
    job: str | None = None
    service: str | None = None
    limit: _Limit = 100
    before: int | None = None
    index: int | None = None
    state: AttemptState | None = None
    most_live: _Count | None = None


class _Submission(Input):
    settings: dict[str, Any]
    name: str | None = None
    token: str = ""


class _Resubmission(_Named):
    only_failed: bool = False
    token: str = ""


class _Application(Input):
    manifest: Manifest
    dry_run: bool = False


class _Scaling(_Named):
    count: int


class Route(NamedTuple):
    input: type[Input]
    handle: Callable[[JobsCore, Caller, Any], object]  # Returns what to send as JSON, or the steps that return it.


def _jobs(core: JobsCore, caller: Caller, query: _JobsQuery) -> object:
    if unknown := (states := set(filter(None, query.state.split(",")))).difference(JobState):
        raise InvalidError(f"{min(unknown)!r} is not a state of a job. Choose from {', '.join(JobState)}.")
    return Views(core, caller).jobs(
        query.limit,
        query.before,
        {JobState(it) for it in states},
        query.user,
        search=query.search,
        after=core.job(caller, query.after) if query.after else None,
        needed_by=core.job(caller, query.needed_by) if query.needed_by else None,
        offset=query.offset,
        failures_first=query.sort == "failures",
    )


def _attempts(core: JobsCore, caller: Caller, query: _AttemptsQuery) -> Steps[AttemptPage]:
    if (query.job is None) == (query.service is None):
        raise InvalidError("Name either a 'job' or a 'service'.")
    of = core.service(caller, query.service) if query.service is not None else core.job(caller, query.job or "")
    return Views(core, caller).attempts(of, query.limit, query.before, query.index, query.state, query.most_live)


def _submit(core: JobsCore, caller: Caller, call: _Submission) -> JobRecord:
    return Views(core, caller).job(core.submit(caller, BatchJob.from_settings(call.settings), call.name, call.token))


def _resubmit(core: JobsCore, caller: Caller, call: _Resubmission) -> Steps[JobRecord]:
    caller = caller.rerunning(core.queue.owner_of(core.job(caller, call.name)))
    return Views(core, caller).job((yield from core.resubmit(caller, call.name, call.only_failed, call.token)))


def _pause(core: JobsCore, caller: Caller, call: _Named, is_paused: bool) -> ScheduleRecord:
    return Views(core, caller).schedule(core.set_paused(caller, call.name, is_paused))


READS = {
    "": Route(_JobsQuery, _jobs),
    "/job": Route(JobQuery, lambda core, who, it: Views(core, who).one_job(core.job(who, it.name))),
    "/attempts": Route(_AttemptsQuery, _attempts),
    "/services": Route(Input, lambda core, who, _: Views(core, who).services()),
    "/service": Route(_Named, lambda core, who, it: Views(core, who).one_service(core.service(who, it.name))),
    "/schedules": Route(Input, lambda core, who, _: Views(core, who).schedules()),
    "/schedule": Route(_Named, lambda core, who, it: Views(core, who).one_schedule(core.definition(who, it.name))),
    "/requests": Route(Input, lambda core, who, _: {"items": list(Views(core, who).requests())}),
    "/uploads": Route(Input, lambda core, who, _: uploads_of_jobs(core, who)),
    "/prometheus": Route(Input, lambda core, who, _: Views(core, who).for_prometheus()),
    "/traefik": Route(Input, lambda core, who, _: Views(core, who).for_traefik()),
}
CHANGES = {
    "/submit": Route(_Submission, _submit),
    "/resubmit": Route(_Resubmission, _resubmit),
    "/cancel": Route(_Named, lambda core, who, it: Views(core, who).job(core.cancel(who, it.name))),
    "/apply": Route(_Application, lambda core, who, it: core.apply(who, it.manifest, it.dry_run)),
    "/scale": Route(_Scaling, lambda core, who, it: Views(core, who).service(core.scale(who, it.name, it.count))),
    "/rollback": Route(_Named, lambda core, who, it: Views(core, who).service(core.roll_back(who, it.name))),
    "/trigger": Route(_Named, lambda core, who, it: Views(core, who).job(core.trigger(who, it.name))),
    "/pause": Route(_Named, partial(_pause, is_paused=True)),
    "/resume": Route(_Named, partial(_pause, is_paused=False)),
    "/remove": Route(_Named, lambda core, who, it: core.remove(who, it.name)),
}


def find_route(is_change: bool, path: str) -> Route:
    routes, others = (CHANGES, READS) if is_change else (READS, CHANGES)
    if path in routes:
        return routes[path]
    if path in others:
        raise InvalidError(f"/offerd/jobs{path} takes a {'GET' if is_change else 'POST'}.")
    raise NotFoundError(f"{NO_ENDPOINT} {'/offerd/jobs' + path[:100]!r}")


def subject_of(given: Input | None, result: object) -> str:
    """What a change was about, for the audit log. Settings may hold secrets, so this has only names and numbers."""
    match given:
        case _Application(manifest=manifest):
            return " ".join((*manifest.service, *manifest.job)) + " (dry run)" * given.dry_run
        case _ if isinstance(result, JobRecord):
            return f"job {result.id} ({result.name})"
        case _Scaling():
            return f"{given.name} to {given.count}"
        case _Named() | _Submission():
            return given.name or ""
    return ""
