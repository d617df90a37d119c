"""The core of the jobs framework, and the calls that change it. Each checks all that it is given before any change.

The shell answers a call only once the store is durable, and so never shows what a crash could undo.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import msgspec

from offerd.client.jobs.definitions import MAX_INSTANCES, BatchJob, JobDefinition, Manifest, check_name
from offerd.client.jobs.definitions import ServiceDefinition as ServiceSettings
from offerd.jobs.access import Caller
from offerd.jobs.batch.queue import JobQueue
from offerd.jobs.batch.schedules import Definition, Schedules
from offerd.jobs.services.catalog import Catalog
from offerd.jobs.services.service import Service
from offerd.jobs.state.attempts import End
from offerd.jobs.state.history import PastAttempt
from offerd.jobs.state.state import State
from offerd.jobs.state.stored import Attempt, Owner, Settings, StoredDefinition, StoredJob, Submitter, Version
from offerd.jobs.state.world import World
from offerd.model.errors import ConflictError, InvalidError, NotFoundError, OfferdError, UnavailableError
from offerd.model.listings.jobs import AttemptState, Change, JobState
from offerd.model.resources.ranges import Ranges
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps

MAX_NAMED = 5000  # Services and job definitions together. One user may have half.
MAX_TOKEN_LENGTH = 100
FORGET_SUBMITTERS_SECONDS = 300.0  # Each time takes a look at every job.


class JobsCore:
    def __init__(self, world: World) -> None:
        """Load what is stored, and go on with it."""
        last_runs: set[int] = set()
        self.state = State(world, self)
        self.queue = JobQueue(self.state, last_runs)
        self.schedules = Schedules(self.state, self.queue, last_runs)
        self.services = Catalog(self.state)
        self.queue.resume()
        self.schedules.resume()
        self.services.resume()
        for framework in self.state.frameworks.values():
            framework.resume()
        self._keep_forgetting_submitters()

    # Finding things. What the caller may not see does not exist for her.

    def job(self, caller: Caller, name: str) -> StoredJob:
        if (job := self.queue.find(name, caller.owner.name)) and caller.may_see(self.queue.owner_of(job)):
            return job
        if (defined := self.schedules.by_name.get(name)) and caller.may_see(self.schedules.submitter_of(defined).owner):
            raise NotFoundError(
                f"Job {name!r} has not run yet. 'offerd schedules {name}' shows when it will, and "
                f"'offerd trigger {name}' runs it now."
            )
        raise NotFoundError(f"There is no job {name[:100]!r}, or it ended long ago. 'offerd jobs' lists them.")

    def service(self, caller: Caller, name: str) -> Service:
        if (service := self.services.by_name.get(name)) and caller.may_see(service.release.framework.owner):
            return service
        raise NotFoundError(f"There is no service {name[:100]!r}. 'offerd services' lists them.")

    def definition(self, caller: Caller, name: str) -> Definition:
        if (found := self.schedules.by_name.get(name)) and caller.may_see(self.schedules.submitter_of(found).owner):
            return found
        raise NotFoundError(f"No file has defined a job {name[:100]!r}. 'offerd schedules' lists those that are.")

    def lasting_settings(self) -> Iterator[StoredDefinition | Version]:
        """The records of all job definitions, and of all versions of services."""
        yield from (it.stored for it in self.schedules.by_name.values())
        for service in self.services.by_name.values():
            yield from service.stored.versions.values()

    # Jobs.

    def submit(self, caller: Caller, settings: BatchJob, name: str | None = None, token: str = "") -> StoredJob:
        """A submission with the `token` of an earlier one of the same user returns that job."""
        settings, submitter = caller.admit(settings)
        name = check_name(name) if name else _default_name(settings)
        if job := self.queue.submitted_with(token := _own_token(submitter.owner, token), settings):
            return job
        after = dict.fromkeys(self.job(caller, it).id for it in settings.after)
        self._check_room(submitter)
        return self.queue.submit(submitter, name, settings, list(after), token=token)

    def resubmit(self, caller: Caller, name: str, only_failed: bool, token: str = "") -> Steps[StoredJob]:
        """Submit a job's settings again, without its dependencies: for all tasks, or those that did not succeed."""
        old = self.job(caller, name)
        if not caller.may_see_settings(owner := self.queue.owner_of(old)):
            caller.permits.require("access_sandboxes", [owner.account], owner.principal)
        if not old.ended:
            raise ConflictError(f"Job {old.id} has not ended. Wait for it, or cancel it.")
        settings, submitter = caller.admit(msgspec.structs.replace(self.queue.settings_of(old), after=[]))
        indexes = (yield from self._unsuccessful(old, settings)) if only_failed else None
        if job := self.queue.submitted_with(token := _own_token(submitter.owner, token), settings):
            return job
        self._check_room(submitter)
        return self.queue.submit(submitter, old.name, settings, indexes=indexes, token=token)

    def cancel(self, caller: Caller, name: str) -> StoredJob:
        """Cancelling a job that has ended changes nothing."""
        job = self.job(caller, name)
        caller.require_control(self.queue.owner_of(job))
        if running := self.queue.unended.get(job.id):
            running.stop(JobState.CANCELLED, f"Cancelled by {caller.owner.name or 'an operator'}.")
        return job

    # Services and definitions.

    def apply(self, caller: Caller, manifest: Manifest, dry_run: bool = False) -> list[Change]:
        """Make the manifest's services and jobs so, all or none. What it does not name is left alone.

        An error about one of them begins with its key, such as `job.load.after: `, by which a client finds its line.
        """
        services = {name: _admit(caller, f"service.{name}", it) for name, it in manifest.service.items()}
        jobs = {name: _admit(caller, f"job.{name}", it) for name, it in manifest.job.items()}
        self._check_names(caller.owner, manifest)
        self.services.check({name: settings for name, (settings, _) in services.items()})
        self.schedules.check(manifest.job, caller.owner.name)
        for _, submitter in (*services.values(), *jobs.values()):
            self.state.check_room(submitter)
        if jobs:
            self.queue.check_room(caller.owner.name, len(jobs))
        changes = [self._apply_service(name, *given, dry_run) for name, given in services.items()]
        if not dry_run:
            self.services.watch_agents()
        return changes + self._apply_jobs(jobs, dry_run)

    def scale(self, caller: Caller, name: str, count: int) -> Service:
        service = self._controlled(caller, name)
        if service.release.settings.every_agent:
            raise ConflictError(f"Service {name!r} runs once on every agent, so it has no count to change.")
        if not 0 <= count <= MAX_INSTANCES:
            raise InvalidError(f"A service has from 0 to {MAX_INSTANCES:,} instances, not {count}.")
        service.scale(count)
        return service

    def roll_back(self, caller: Caller, name: str) -> Service:
        service = self._controlled(caller, name)
        service.roll_back()
        return service

    def trigger(self, caller: Caller, name: str) -> StoredJob:
        definition = self.definition(caller, name)
        caller.require_control(self.schedules.submitter_of(definition).owner)
        return self.schedules.trigger(definition)

    def set_paused(self, caller: Caller, name: str, is_paused: bool) -> Definition:
        definition = self.definition(caller, name)
        caller.require_control(self.schedules.submitter_of(definition).owner)
        self.schedules.set_paused(definition, is_paused)
        return definition

    def remove(self, caller: Caller, name: str) -> None:
        """Remove a service, whose instances are then stopped, or a job's definition, whose runs go on."""
        if name in self.schedules.by_name:
            definition = self.definition(caller, name)
            caller.require_control(self.schedules.submitter_of(definition).owner)
            self.schedules.remove(definition)
        elif name in self.services.by_name:
            caller.require_control((service := self.service(caller, name)).release.framework.owner)
            service.scale(0, is_removed=True)
        else:
            raise NotFoundError(f"There is no service or job definition {name[:100]!r}. To end a job, cancel it.")

    # What the frameworks report.

    def changed(self, attempt: Attempt, status: pb.TaskStatus) -> None:
        if attempt.version:
            self.services.by_name[attempt.work].changed(attempt, status)
        else:
            self.queue.unended[int(attempt.work)].changed(status)

    def ended(self, attempt: Attempt, end: End, record: PastAttempt) -> None:
        if not attempt.version:
            self.queue.ended(attempt, end, record)
        elif not attempt.is_lost:
            self.services.by_name[attempt.work].ended(attempt, end, record)

    def downtimes_changed(self) -> None:
        self.services.converge_all()

    def _keep_forgetting_submitters(self) -> None:
        if any(it.is_dormant for it in self.state.frameworks.values()):
            kept = chain(self.queue.by_id.values(), self.lasting_settings())
            self.state.forget_frameworks(in_use={it.framework for it in kept})
        self.state.clock.call_later(FORGET_SUBMITTERS_SECONDS, self._keep_forgetting_submitters)

    def _check_room(self, submitter: Submitter) -> None:
        self.state.check_room(submitter)
        self.queue.check_room(submitter.owner.name)

    def _unsuccessful(self, job: StoredJob, settings: BatchJob) -> Steps[Ranges]:
        indexes, history = self.queue.indexes_of(job), self.state.history
        if job.state is JobState.SUCCEEDED:
            raise ConflictError(f"Every task of job {job.id} succeeded. Resubmit it whole to run them again.")
        if settings.gang:
            return indexes
        if not history.is_whole(str(job.id)):
            raise ConflictError(f"Job {job.id} had too many attempts for all to be kept. Resubmit it whole.")
        succeeded: list[tuple[int, int]] = []
        for chunk in history.read(str(job.id), state=AttemptState.SUCCEEDED):
            succeeded += Ranges.of((it.index, it.index) for _, it in chunk).spans()
            yield None
        if not (left := indexes - Ranges.of(succeeded)):
            raise ConflictError(f"Every task of job {job.id} had an attempt that succeeded. Resubmit it whole.")
        return left

    def _controlled(self, caller: Caller, name: str) -> Service:
        service = self.service(caller, name)
        caller.require_control(service.release.framework.owner)
        if service.stored.is_removed:
            raise ConflictError(f"Service {name!r} is being removed. Apply its file to bring it back.")
        return service

    def _check_names(self, owner: Owner, manifest: Manifest) -> None:
        """Names are the whole cluster's, since proxies find services by them."""
        services = {name: it.release.framework.owner for name, it in self.services.by_name.items()}
        jobs = {name: self.schedules.submitter_of(it).owner for name, it in self.schedules.by_name.items()}
        owners = services | jobs
        for name in (names := [*manifest.service, *manifest.job]):
            kind, other, others = ("job", "service", services) if name in manifest.job else ("service", "job", jobs)
            if owners.setdefault(name, owner).name != owner.name:
                raise ConflictError(f"{kind}.{name}: The name {name!r} is taken by another user. Choose another.")
            if name in others:
                raise ConflictError(
                    f"{kind}.{name}: {name!r} is the name of a {other}. Remove that, or choose another."
                )
        is_full = len(owners) > MAX_NAMED or sum(it.name == owner.name for it in owners.values()) > MAX_NAMED // 2
        if is_full and len(owners) > len(services) + len(jobs):
            raise UnavailableError(
                f"These {len(names):,} would pass the limit of {MAX_NAMED // 2:,} services and job definitions for one "
                f"user, or {MAX_NAMED:,} in all. Remove some."
            )

    def _apply_service(self, name: str, settings: ServiceSettings, submitter: Submitter, dry_run: bool) -> Change:
        service, old = self.services.by_name.get(name), None
        if service and not service.stored.is_removed:
            release = service.release
            old = _plain(release.settings, release.framework.submitter) | {"count": service.stored.count}
            old = {} if release.problem else old
        change = _change("service", name, old, _plain(settings, submitter) | {"count": settings.count})
        if dry_run:
            return change
        service = self.services.get_or_add(name)
        if change.settings.keys() - {"count"}:
            service.define(settings, submitter)
        if change.settings:
            service.scale(settings.count)
        return msgspec.structs.replace(change, version=service.stored.target)

    def _apply_jobs(self, given: Mapping[str, tuple[JobDefinition, Submitter]], dry_run: bool) -> list[Change]:
        changes = []
        for name, (settings, submitter) in given.items():
            known = self.schedules.by_name.get(name)
            old = _plain(known.settings, self.schedules.submitter_of(known)) if known else None
            changes.append(_change("job", name, {} if known and known.problem else old, _plain(settings, submitter)))
        changed = {it.name: given[it.name] for it in changes if it.settings}
        runs = self.schedules.define(changed) if changed and not dry_run else {}
        return [msgspec.structs.replace(it, job=str(runs[it.name].id)) if it.name in runs else it for it in changes]


def _admit(caller: Caller, key: str, settings: Settings) -> tuple[Settings, Submitter]:
    try:
        return caller.admit(settings)
    except OfferdError as error:
        error.args = (f"{key}: {error}",)
        raise


def _plain(settings: JobDefinition | ServiceSettings, submitter: Submitter) -> dict[str, Any]:
    return settings.to_settings() | {"account": submitter.owner.account}


def _change(kind: str, name: str, old: dict[str, Any] | None, new: dict[str, Any]) -> Change:
    before = old or {}
    differing = {key: (before.get(key), new.get(key)) for key in new | before if before.get(key) != new.get(key)}
    action = "create" if old is None else "update" if differing else "unchanged"
    return Change(kind=kind, name=name, action=action, settings=differing)


def _own_token(owner: Owner, token: str) -> str:
    if len(token) > MAX_TOKEN_LENGTH:
        raise InvalidError(f"A submission's token has at most {MAX_TOKEN_LENGTH} characters.")
    return token and f"{owner.name} {token}"


def _default_name(settings: BatchJob) -> str:
    """The name of the program, or else of the image, as far as a name may have its characters."""
    path = settings.command[0] if settings.command else settings.image
    name = "".join(it if it.isascii() and it.isalnum() else "-" for it in path.rpartition("/")[2])[:100].strip("-")
    return "job" if not name or name.isdigit() else name
