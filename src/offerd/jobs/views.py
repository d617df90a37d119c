"""The jobs, attempts, services and schedules that a caller may see, and the endpoints as proxies read them."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import msgspec

from offerd.jobs.access import Caller
from offerd.jobs.batch.job import Job
from offerd.jobs.batch.schedules import Definition
from offerd.jobs.core import JobsCore
from offerd.jobs.services.launcher import Launcher
from offerd.jobs.services.service import Service
from offerd.jobs.state.attempts import fields_of
from offerd.jobs.state.stored import Attempt, StoredJob
from offerd.model.errors import OfferdError
from offerd.model.listings.jobs import (
    AttemptPage,
    AttemptRecord,
    AttemptState,
    InstanceRecord,
    JobRecord,
    JobState,
    ScheduleRecord,
    ServiceRecord,
)
from offerd.wire.steps import Steps

NEXT_RUNS_SHOWN = 5
RECENT_SECONDS = 86400  # For so long after its end, a job with failures is listed first.


class JobPage(msgspec.Struct):
    items: list[JobRecord]
    total: int
    states: dict[JobState, int]  # How many jobs of each state match, whichever states were asked for.


class Views:
    def __init__(self, core: JobsCore, caller: Caller) -> None:
        self._core, self._caller, self._frameworks = core, caller, core.state.frameworks

    def jobs(
        self,
        limit: int,
        before: int | None = None,
        states: Collection[JobState] = (),
        user: str | None = None,
        *,
        search: str = "",
        after: StoredJob | None = None,
        needed_by: StoredJob | None = None,
        offset: int = 0,
        failures_first: bool = False,
    ) -> JobPage:
        """The latest jobs first. For the next page, pass the ID of the last as `before`, or give an `offset`."""
        seen = {
            number: f"{it.owner.name} {it.role}".lower()
            for number, it in self._frameworks.items()
            if user in (None, it.owner.name) and self._caller.may_see(it.owner)
        }
        by_id = self._core.queue.by_id
        found = filter(None, map(by_id.get, needed_by.after)) if needed_by else reversed(by_id.values())
        jobs = [it for it in found if it.framework in seen and (not after or after.id in it.after)]
        if search := search.strip().lower():
            jobs = [
                it for it in jobs if search in it.name.lower() or search in seen[it.framework] or search == str(it.id)
            ]
        counts = Counter(it.state for it in jobs)
        jobs = [it for it in jobs if it.state in states] if states else jobs
        if failures_first:
            since, failed = self._core.state.clock.time() - RECENT_SECONDS, JobState.FAILED
            jobs.sort(key=lambda it: not ((it.failed or it.state is failed) and (it.ended or since) >= since))
        page = islice((it for it in jobs if before is None or it.id < before), offset, offset + limit)
        return JobPage([self.job(it) for it in page], len(jobs), counts)

    def job(self, job: StoredJob, *, in_full: bool = False) -> JobRecord:
        framework, running = self._frameworks[job.framework], self._core.queue.unended.get(job.id)
        live = running.running if running else 0
        is_shown = in_full and self._caller.may_see_settings(framework.owner)
        return JobRecord(
            id=str(job.id),
            name=job.name,
            state=job.state,
            user=framework.owner.name,
            role=framework.role,
            count=job.count,
            waiting=job.count - job.succeeded - job.failed - live if running and not running.is_stopping else 0,
            running=live,
            succeeded=job.succeeded,
            failed=job.failed,
            submitted=job.submitted,
            started=job.started,
            ended=job.ended,
            exit_code=job.exit_code,
            reason=job.reason,
            wait=running.wait() if running else None,
            after=[str(it) for it in job.after],
            schedule=job.definition or None,
            due=job.due,
            settings=self._core.queue.plain_settings_of(job) if is_shown else None,
        )

    def one_job(self, job: StoredJob) -> dict[str, Any]:
        """The job in full, with what the caller may do to it."""
        owner = self._core.queue.owner_of(job)
        rights = {"may_control": self._caller.may_control(owner), "may_resubmit": self._may_resubmit(job)}
        return msgspec.structs.asdict(self.job(job, in_full=True)) | rights

    def one_service(self, service: Service) -> dict[str, Any]:
        rights = {"may_control": self._caller.may_control(service.release.framework.owner)}
        return msgspec.structs.asdict(self.service(service, in_full=True)) | rights

    def one_schedule(self, definition: Definition) -> dict[str, Any]:
        rights = {"may_control": self._caller.may_control(self._core.schedules.submitter_of(definition).owner)}
        return msgspec.structs.asdict(self.schedule(definition, in_full=True)) | rights

    def requests(self) -> Iterator[dict[str, Any]]:
        """The job or service that is next in each request to the master, and how many others share the request."""
        for framework in self._frameworks.values():
            for queue in framework.requests() if self._caller.may_see(framework.owner) else ():
                row = {"framework_id": framework.info.id.value, "request": queue.name, "others": len(queue.jobs) - 1}
                match queue.first:
                    case Job(stored=job):
                        yield row | {"kind": "job", "id": str(job.id), "name": job.name}
                    case Launcher(release=release):
                        yield row | {"kind": "service", "id": release.maker.work, "name": release.maker.work}

    def attempts(
        self,
        of: StoredJob | Service,
        limit: int,
        before: int | None = None,
        index: int | None = None,
        state: AttemptState | None = None,
        most_live: int | None = None,
    ) -> Steps[AttemptPage]:
        """The first page has all the live attempts that match, or `most_live` of them, beyond its `limit`."""
        work, running = (of.name, of) if isinstance(of, Service) else (str(of.id), self._core.queue.unended.get(of.id))
        live = running.live.values() if running and before is None else ()
        records = (AttemptRecord(**self._fields(it)) for it in live if index in (None, it.index))
        found = {it.task_id: it for it in islice((it for it in records if state in (None, it.state)), most_live)}
        most = len(found) + limit
        for chunk in self._core.state.history.read(work, before, index, state):
            for position, it in chunk:
                if len(found) >= most:
                    return AttemptPage(list(found.values()), position + 1)
                found.setdefault(it.task_id, it.as_record())  # A later record of the same attempt corrects this one.
            yield None
        return AttemptPage(list(found.values()), None)

    def services(self) -> list[ServiceRecord]:
        return [self.service(it) for it in self._services()]

    def service(self, service: Service, *, in_full: bool = False) -> ServiceRecord:
        stored, release = service.stored, service.release
        instances = sorted(service.live.values(), key=lambda it: (it.index, it.launched))
        healthy = [it for it in instances if service.is_healthy(it)]
        is_shown = in_full and self._caller.may_see_settings(release.framework.owner)
        return ServiceRecord(
            name=service.name,
            state=service.condition,
            user=release.framework.owner.name,
            role=release.framework.role,
            version=stored.target,
            count=len(service.indexes),
            healthy=len(healthy),
            updated=sum(it.version == stored.target for it in healthy),
            endpoints=[endpoint for it in healthy if (endpoint := service.endpoint_of(it))],
            changed=stored.changed,
            reason=release.problem or stored.reason,
            wait=service.wait(),
            instances=[self._instance(service, it) for it in instances] if in_full else None,
            settings=release.settings.to_settings() if is_shown else None,
        )

    def schedules(self) -> list[ScheduleRecord]:
        schedules = self._core.schedules
        seen = [it for it in schedules.by_name.values() if self._caller.may_see(schedules.submitter_of(it).owner)]
        return [self.schedule(it) for it in sorted(seen, key=lambda it: it.name)]

    def schedule(self, definition: Definition, *, in_full: bool = False) -> ScheduleRecord:
        """Without `in_full`, the record has only the last run and the next."""
        submitter, settings = self._core.schedules.submitter_of(definition), definition.settings
        runs = (job for it in definition.stored.runs if (job := self._core.queue.by_id.get(it)))
        return ScheduleRecord(
            name=definition.name,
            user=submitter.owner.name,
            role=submitter.role,
            schedule=settings.schedule,
            timezone=settings.timezone,
            after=settings.after,
            paused=definition.stored.is_paused,
            next_runs=list(islice(definition.next_runs(), NEXT_RUNS_SHOWN if in_full else 1)),
            runs=[self.job(it) for it in islice(runs, None if in_full else 1)],
            settings=settings.to_settings() if in_full and self._caller.may_see_settings(submitter.owner) else None,
        )

    def for_prometheus(self) -> list[dict[str, Any]]:
        """A target group for each healthy instance, as Prometheus's `http_sd_configs` reads them."""
        return [
            {
                "targets": [endpoint],
                "labels": {
                    "service": service.name,
                    "__meta_offerd_service": service.name,
                    "__meta_offerd_index": str(it.index),
                    "__meta_offerd_version": str(it.version),
                    "__meta_offerd_hostname": it.agent.hostname,
                    "__meta_offerd_role": self._frameworks[it.framework].role,
                    "__meta_offerd_user": self._frameworks[it.framework].owner.name,
                },
            }
            for service in self._services()
            for it in service.live.values()
            if (endpoint := service.endpoint_of(it))
        ]

    def for_traefik(self) -> dict[str, Any]:
        """A router and a load balancer for each service that has an endpoint, as Traefik's HTTP provider reads them."""
        routers, balancers = {}, {}
        for service in self._services():
            if endpoints := sorted(filter(None, map(service.endpoint_of, service.live.values()))):
                hosts = (service.name.lower(), *service.release.settings.hosts)
                routers[service.name] = {"rule": " || ".join(f"Host(`{it}`)" for it in hosts), "service": service.name}
                balancers[service.name] = {"loadBalancer": {"servers": [{"url": f"http://{it}"} for it in endpoints]}}
        return {"http": {"routers": routers, "services": balancers}} if routers else {}

    def _may_resubmit(self, job: StoredJob) -> bool:
        owner = self._core.queue.owner_of(job)
        if not (job.ended and self._caller.may_see_settings(owner)):
            return False
        try:
            self._caller.rerunning(owner).admit(self._core.queue.settings_of(job))
        except OfferdError:
            return False
        return True

    def _services(self) -> Iterator[Service]:
        services = (it for _, it in sorted(self._core.services.by_name.items()))
        return (it for it in services if self._caller.may_see(it.release.framework.owner))

    def _instance(self, service: Service, it: Attempt) -> InstanceRecord:
        return InstanceRecord(**self._fields(it), healthy=service.is_healthy(it), endpoint=service.endpoint_of(it))

    def _fields(self, attempt: Attempt) -> dict[str, Any]:
        return fields_of(attempt, self._frameworks[attempt.framework].info.id.value)
