"""`JobsClient`. Modules that need protobuf are imported inside the methods, so that listings start quickly."""

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from offerd.client.records import Page
from offerd.client.uploads.upload import Upload
from offerd.client.workloads.connection import JobsConnection
from offerd.model.errors import ConflictError, InvalidError, NotFoundError, OfferdError
from offerd.model.listings.jobs import (
    CODES_ABOUT_OFFERS,
    MAX_PAGE,
    MAX_WAIT_SECONDS,
    AttemptPage,
    AttemptRecord,
    AttemptState,
    Change,
    JobRecord,
    ScheduleRecord,
    ServiceRecord,
    ServiceState,
    Wait,
)
from offerd.model.uploads import is_digest

if TYPE_CHECKING:
    from offerd.client.jobs.definitions import BatchJob, Manifest
    from offerd.client.jobs.template import Template
    from offerd.client.workloads.files.job_file import JobFile
    from offerd.client.workloads.logs import Output

R = TypeVar("R", JobRecord, ServiceRecord)
S = TypeVar("S", bound="Template")

WAIT_PATIENCE_SECONDS = 600.0  # A wait outlasts a longer outage than other calls do.
POLL_SECONDS, LONGEST_POLL_SECONDS = 0.2, 2.0
POLL_TIME_SHARE = 0.05
ATTEMPTS_PER_CALL = 1000
MAX_EXPLAINED = 20  # The master is asked about so many different requests for one listing.

_UPLOADED = {"upload": Upload.of_folder, "requirements": Upload.of_requirements}  # How each setting is packed.


class UpdateFailedError(OfferdError):
    """A service did not reach the version that was waited for. `service` is its record."""

    def __init__(self, message: str, service: ServiceRecord) -> None:
        super().__init__(message)
        self.service = service


class JobsClient(JobsConnection):
    """An `Operator` that also submits jobs, and keeps services and schedules. Use it inside `async with`.

    A job is named by its ID, or by its name, which stands for the caller's latest job of that name.
    """

    # Jobs.

    async def submit(self, job: "BatchJob", *, name: str | None = None, token: str | None = None) -> JobRecord:
        """Return once the job is stored. A second submission with the same `token` returns the first one's job."""
        job = (await self._with_digests({"": job}, Path()))[""]
        return await self._change(
            "/submit", JobRecord, settings=job.to_settings(), name=name, token=token or os.urandom(12).hex()
        )

    async def resubmit(self, job: str, *, only_failed: bool = False, token: str | None = None) -> JobRecord:
        """Submit an ended job again as a new one: whole, or only the tasks that did not succeed."""
        old = await self._get("/job", JobRecord, name=job)
        await self._send_uploads([Upload(it) for name in _UPLOADED if (it := (old.settings or {}).get(name))])
        job_id = old.id  # On a repeat, a name would mean the new job.
        token = token or os.urandom(12).hex()
        return await self._change("/resubmit", JobRecord, name=job_id, only_failed=only_failed, token=token)

    async def cancel(self, job: str) -> JobRecord:
        """Start no more of the job's tasks, and kill those that run. This does not wait for them to end."""
        return await self._change("/cancel", JobRecord, name=job)

    async def jobs(self, *, state: str = "", user: str | None = None, limit: int | None = None) -> Page[JobRecord]:
        """The latest first. `state` lists states, with commas between. Without a `limit`, all that match."""
        found: list[JobRecord] = []
        while True:
            most, before = min(MAX_PAGE, (limit or 2**31) - len(found)), found[-1].id if found else None
            page = await self._get("", Page[JobRecord], state=state, user=user, limit=most, before=before)
            found += page
            if len(page) < most or len(found) == limit:
                return Page(await self._explained(found), page.total)

    async def job(self, job: str, *, explain: bool = True) -> JobRecord:
        """To `explain` why a job waits, the master looks at its agents. That costs much more than the rest."""
        record = await self._get("/job", JobRecord, name=job)
        return (await self._explained([record]))[0] if explain else record

    async def wait(self, job: str | JobRecord) -> JobRecord:
        """Return the job once it has ended, in whatever state."""
        record = job if isinstance(job, JobRecord) else await self._get("/job", JobRecord, name=job)
        while record.ended is None:
            record = await self._get(
                "/job", JobRecord, patience=WAIT_PATIENCE_SECONDS, name=record.id, wait=MAX_WAIT_SECONDS
            )
        return record

    async def attempts(
        self, of: JobRecord | ServiceRecord, *, index: int | None = None, state: str | None = None
    ) -> AsyncGenerator[AttemptRecord]:
        """Yield the live attempts, and then the ended ones, the latest to end first."""
        query: dict[str, Any] = {"job": of.id} if isinstance(of, JobRecord) else {"service": of.name}
        query |= {"index": index, "state": state, "limit": ATTEMPTS_PER_CALL}
        while True:
            page = await self._get("/attempts", AttemptPage, **query)
            for attempt in page.items:
                yield attempt
            if page.next is None:
                return
            query["before"] = page.next

    def logs(
        self,
        of: JobRecord | ServiceRecord,
        *,
        index: int | None = None,
        attempt: int | None = None,
        failed: bool = False,
        follow: bool = False,
    ) -> "AsyncGenerator[Output]":
        """Yield the output of each task's latest attempt or, with `failed`, of its latest that failed.

        With `follow`, go on until the job has ended or the service is gone.
        """
        from offerd.client.workloads.logs import LogReader

        async def is_over(within: float) -> bool:
            if isinstance(of, JobRecord):
                return (await self._get("/job", JobRecord, name=of.id, wait=within)).ended is not None
            await asyncio.sleep(within)
            return not await self._exists("/service", of.name)

        async def attempts() -> AsyncGenerator[AttemptRecord]:
            """Unless it is named, an index that a service has been scaled down from is left out."""
            most = max(of.count, 1) if isinstance(of, ServiceRecord) and index is None else math.inf
            async with aclosing(self.attempts(of, index=index, state=AttemptState.FAILED if failed else None)) as found:
                async for it in found:
                    if it.index < most or not it.ended:
                        yield it

        reader = LogReader(self, attempts, attempt)
        if follow:
            return reader.follow(is_over)
        which = f"attempt {attempt}" if attempt else "task" if index is None else f"task {index}"
        advice = " --follow waits for them." * (not (failed or (isinstance(of, JobRecord) and of.ended)))
        return reader.read(f"There are no logs, since no {which} has {'failed' if failed else 'started'}.{advice}")

    async def obstacle(self, settings: "Template", role: str) -> str | None:
        """Why the cluster's agents could not run such tasks even if they were idle, or None if they could."""
        from offerd.client.jobs.placement import explain_obstacle

        return explain_obstacle(settings.to_request(), role, await self.agent_totals()) if settings.count else None

    # Files, and the services and jobs that they define.

    async def apply(
        self, what: "str | os.PathLike[str] | JobFile | Manifest", *, dry_run: bool = False
    ) -> list[Change]:
        """Make a file's services and jobs so, all or none. What it does not name is left alone."""
        from offerd.client.workloads.files.job_file import JobFile

        if isinstance(what, str | os.PathLike):
            what = JobFile.read(what)
        if not isinstance(what, JobFile):
            return await self._apply(what, Path(), dry_run)
        if what.comes_after_others:
            what.check_after([it.name for it in await self.schedules()])
        with what.locating_refusal():
            return await self._apply(what.manifest, what.folder, dry_run)

    async def _apply(self, manifest: "Manifest", folder: Path, dry_run: bool) -> list[Change]:
        named: dict[str, Any] = {f"service.{name}": it for name, it in manifest.service.items()}
        named |= {f"job.{name}": it for name, it in manifest.job.items()}
        tables: dict[str, dict[str, Template]] = {"service": {}, "job": {}}
        for key, settings in (await self._with_digests(named, folder, dry_run)).items():
            kind, _, name = key.partition(".")
            tables[kind][name] = settings
        return await self._change("/apply", list[Change], manifest=tables, dry_run=dry_run)

    async def remove(self, name: str) -> None:
        """Remove a service, whose instances are then stopped, or a job's definition, whose runs go on."""

        async def is_gone() -> bool | None:
            return None if await self._exists("/schedule", name) or await self._exists("/service", name) else True

        await self._change("/remove", object, outcome=is_gone, name=name)

    async def services(self) -> list[ServiceRecord]:
        return await self._explained(await self._get("/services", list[ServiceRecord]))

    async def service(self, name: str, *, explain: bool = True) -> ServiceRecord:
        record = await self._get("/service", ServiceRecord, name=name)
        return (await self._explained([record]))[0] if explain else record

    async def endpoints(self, name: str) -> list[str]:
        """`host:port` of each of the service's healthy instances."""
        return (await self._get("/service", ServiceRecord, name=name)).endpoints

    async def scale(self, name: str, count: int) -> ServiceRecord:
        return await self._change("/scale", ServiceRecord, name=name, count=count)

    async def rollback(self, name: str) -> ServiceRecord:
        """Go back to the last version that was healthy or, if that is the present one, to the one before it."""
        before = await self._get("/service", ServiceRecord, name=name)

        async def rolled_back() -> ServiceRecord | None:
            now = await self._get("/service", ServiceRecord, name=name)
            return now if now.version != before.version else None

        return await self._change("/rollback", ServiceRecord, outcome=rolled_back, name=name)

    async def wait_for_service(self, name: str, version: int | None = None) -> ServiceRecord:
        """Return once all instances are healthy and run `version`, by default the present, and all others are gone.

        Raises `UpdateFailedError` if the update goes back or is replaced, or if instances keep failing.
        """
        while True:
            asked_at = time.monotonic()
            service = await self._get("/service", ServiceRecord, patience=WAIT_PATIENCE_SECONDS, name=name)
            version = version or service.version
            if service.state is ServiceState.REMOVING:
                raise ConflictError(f"Service {name!r} is being removed.")
            if service.version != version:
                cause = service.reason or f"It was changed to version {service.version} meanwhile."
                raise UpdateFailedError(f"Service {name!r} did not reach version {version}. {cause}", service)
            if service.state is ServiceState.FAILING:
                raise UpdateFailedError(f"Service {name!r} does not come up. {service.reason}", service)
            if service.state is ServiceState.RUNNING:
                return service
            await _pause_after_poll(asked_at)

    async def wait_for_removal(self, name: str) -> None:
        """Return once a removed service's last instance has ended."""
        with suppress(NotFoundError):
            while True:
                asked_at = time.monotonic()
                if (await self._get("/service", ServiceRecord, name=name)).state is not ServiceState.REMOVING:
                    return
                await _pause_after_poll(asked_at)

    async def schedules(self) -> list[ScheduleRecord]:
        """The jobs that files define, each with its last run and its next."""
        return await self._get("/schedules", list[ScheduleRecord])

    async def schedule(self, name: str) -> ScheduleRecord:
        return await self._get("/schedule", ScheduleRecord, name=name)

    async def trigger(self, name: str) -> JobRecord:
        """Run a job that a file defines now, and then the jobs that come after it."""
        known = {it.id for it in (await self.schedule(name)).runs}

        async def triggered() -> JobRecord | None:
            return next((it for it in (await self.schedule(name)).runs if it.id not in known and not it.due), None)

        return await self._change("/trigger", JobRecord, outcome=triggered, name=name)

    async def pause(self, name: str) -> ScheduleRecord:
        """Start no more runs of a job that a file defines, unless it is triggered. A run that has begun goes on."""
        return await self._change("/pause", ScheduleRecord, name=name)

    async def resume(self, name: str) -> ScheduleRecord:
        """End a pause. What was due meanwhile is not run."""
        return await self._change("/resume", ScheduleRecord, name=name)

    async def _with_digests(self, named: Mapping[str, S], folder: Path, dry_run: bool = False) -> dict[str, S]:
        """Send what the settings name by paths from `folder`, and put digests in their place. Errors have the key."""
        result, packed = dict(named), dict[tuple[str, str], Upload]()
        for (key, settings), (name, pack) in product(named.items(), _UPLOADED.items()):
            if (given := getattr(settings, name)) and (name, given) not in packed:
                try:
                    is_packed = isinstance(given, Upload) or is_digest(given)
                    source = given if is_packed else folder / Path(given).expanduser()
                    packed[name, given] = await asyncio.to_thread(pack, source)
                except InvalidError as error:
                    raise InvalidError(f"{key}.{name}: {error}" if key else str(error)) from None
            if given:
                result[key] = replace(result[key], **{name: packed[name, given].digest})
        await self._send_uploads([] if dry_run else packed.values())
        return result

    async def _exists(self, path: str, name: str) -> bool:
        with suppress(NotFoundError):
            return bool(await self._get(path, object, name=name))
        return False

    async def _explained(self, records: Iterable[R]) -> list[R]:
        """Give the records that wait for resources the cause that the master finds."""
        records = list(records)
        waits = dict.fromkeys(it.wait for it in reversed(records) if it.wait and it.wait.framework_id)
        asked = list(waits)[:MAX_EXPLAINED]
        causes = dict(zip(asked, await asyncio.gather(*map(self._cause, asked)), strict=True))
        return [replace(it, wait=causes[it.wait]) if it.wait and it.wait in causes else it for it in records]

    async def _cause(self, wait: Wait) -> Wait:
        with suppress(OfferdError):  # The request may have been answered meanwhile.
            query = {"name": wait.framework_id or ""} | ({"request": wait.request} if wait.request else {})
            for reason in (await self.get("/offerd/why", **query))["subjects"][0]["reasons"]:
                if reason["code"] not in CODES_ABOUT_OFFERS:
                    parts = {name: reason.get(name) for name in ("code", "outlook", "remedy")}
                    return replace(wait, reason=reason["message"], **parts)
        return wait


async def _pause_after_poll(asked_at: float) -> None:
    """To list a large service takes a while, and must not take the time in which its instances could be replaced."""
    await asyncio.sleep(min(max(POLL_SECONDS, (time.monotonic() - asked_at) / POLL_TIME_SHARE), LONGEST_POLL_SECONDS))
