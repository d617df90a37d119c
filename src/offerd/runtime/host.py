"""The real machine behind the core's `Host`."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
import structlog

from offerd.agent.allotments import Allotment
from offerd.agent.host import HostError, ProcessReport, ProcessSpec, Run, Volume
from offerd.agent.views import metrics
from offerd.model.errors import InvalidError, OfferdError
from offerd.model.metrics import Sample, Samples
from offerd.runtime.disk.pressure import DiskPressure
from offerd.runtime.disk.quota_watch import DiskWatch
from offerd.runtime.disk.quotas import quotas_of
from offerd.runtime.disk.reserve import Reserve
from offerd.runtime.disk.usage import Quota
from offerd.runtime.filesystem.background import Trash, remove_in_background
from offerd.runtime.filesystem.confined import host_errors
from offerd.runtime.filesystem.free_space import UNITS, Disk
from offerd.runtime.isolation import statistics
from offerd.runtime.isolation.gpus import Gpus
from offerd.runtime.isolation.limits import check_enforceable, limits_of
from offerd.runtime.isolation.usage_watch import UsageWatch
from offerd.runtime.launch.planner import Container, Launcher, Notes
from offerd.runtime.launch.scratch import Scratch
from offerd.runtime.provisioner import request
from offerd.runtime.provisioner.fetcher import fetch_cache
from offerd.runtime.provisioner.images import image_store
from offerd.runtime.sandboxes.collector import Collector
from offerd.runtime.sandboxes.directories import Sandboxes
from offerd.runtime.sandboxes.files import open_regular
from offerd.runtime.sandboxes.volumes import Holder, Volumes
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.protocol import Plan
from offerd.runtime.supervisor_client import SupervisorClient
from offerd.store.padded import PaddedDatabase
from offerd.store.sqlite import Database
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

log = structlog.get_logger()

STDERR_TAIL_BYTES = 1024
END_POLL_SECONDS = 0.01
EVICTION_SECONDS = 10.0  # After that, the disk is watched again although its space has not come back.


class LinuxHost:
    def __init__(self, settings: RuntimeSettings, gpus: Gpus) -> None:
        self._settings = settings
        self.gpus = gpus
        self.sandboxes = Sandboxes(settings.work_dir)
        self._trash = Trash()
        self.volumes = Volumes(settings.work_dir, self._trash)
        self.supervisor = SupervisorClient(settings.work_dir / "supervisor", settings.hierarchy)
        self._scratch = Scratch(settings.work_dir, self._trash)
        self._launcher = Launcher(settings, gpus, self._scratch)
        self._reserve = Reserve(settings.work_dir)
        on_excess = self._evict if settings.enforces_disk else None
        self._disk = DiskWatch(settings.disk_watch_interval, self._quotas, on_excess)
        self.collector = Collector(
            self.sandboxes.root,
            self.sandboxes.live,
            delay=settings.gc_delay,
            headroom=settings.gc_headroom,
            interval=settings.gc_interval,
        )
        self._pressure = DiskPressure(
            settings.work_dir,
            self.collector,
            self._reserve,
            quotas=self._quotas,
            is_idle=lambda: not self._containers,
            measure_slowly=self._disk.measure,
            drop_caches=self._drop_caches,
            evict=self._evict_and_remove,
        )
        self._containers: dict[str, Container] = {}
        self._pids: dict[str, int] = {}  # Of what the supervisor runs, by key.
        self._usage = UsageWatch(settings, self.supervisor, self._containers, lambda: self._pids)
        self._has_connected = False
        self._fetching: set[str] = set()
        self._fetches = {"succeeded": 0, "failed": 0}

    # The daemon's side.

    def open_store(self, path: Path) -> Database:
        """Under the work directory's lock."""
        return PaddedDatabase(path, self._reserve.release_if_needed)

    async def connect(self) -> list[ProcessReport]:
        """Reach the supervisor, and return every process that it knows."""
        self._reserve.release_if_needed()
        try:
            reports = await self.supervisor.connect()
        except (OfferdError, OSError) as error:
            if not any(map(Disk.at(self._settings.work_dir).is_nearly_full, UNITS)):
                raise
            raise OfferdError(
                f"The disk of {self._settings.work_dir} is full. Free some space, and start the agent again. {error}"
            ) from error
        self._pids = {report.key: report.pid for report in reports if report.running}
        for report in reports:
            self._note(report)
        self._fetches["failed"] += len(self._fetching - self._pids.keys())  # They were lost with a journal.
        self._fetching &= self._pids.keys()
        for key, notes in self.supervisor.notes.items():
            self.gpus.restore(key, msgspec.convert(notes, Notes).gpus)
        if not self._has_connected:
            self._has_connected = True
            check_enforceable(self.supervisor.layout, self._settings)
            fetch_cache.empty(self._settings.fetch)
            self._scratch.recover(self._pids)
        return reports

    async def listen(self, on_report: Callable[[ProcessReport], None]) -> None:
        """Pass reports on until the supervisor dies."""
        await self.supervisor.listen(lambda report: on_report(self._note(report)))

    def _note(self, report: ProcessReport) -> ProcessReport:
        self._pids[report.key] = report.pid
        if report.key in self._fetching and (report.pid or not report.running):
            self._count_fetch(report)
        if not report.running:
            del self._pids[report.key]
            self.gpus.release(report.key)
            self._scratch.drop(report.key)
        return self._usage.explained(report) if report.limitation else report

    def metrics(self) -> Samples:
        fetch, fetcher = self._settings.fetch, "containerizer/fetcher"
        yield Sample("slave/executor_directory_max_allowed_age_secs", self.collector.max_age(), metrics.SANDBOX_AGE)
        yield Sample(f"{fetcher}/cache_size_total_bytes", fetch.cache_bytes, metrics.CACHE_CAPACITY)
        yield Sample(f"{fetcher}/cache_size_used_bytes", fetch_cache.used_bytes(fetch), metrics.CACHE_USED)
        for name, count in self._fetches.items():
            yield Sample(f"{fetcher}/task_fetches_{name}", count, metrics.FETCHES, (name,))
        for name, count in self.collector.removals().items():
            family, labels = (metrics.SANDBOXES_KEPT, ()) if name == "pending" else (metrics.REMOVALS, (name,))
            yield Sample(f"gc/path_removals_{name}", count, family, labels)

    def _count_fetch(self, report: ProcessReport) -> None:
        """One that a kill cut short has failed, as in Mesos. A program that cannot run is not the fetch's fault."""
        self._fetching.remove(report.key)
        has_failed = not report.pid and (report.status is not None or report.error.startswith(request.FETCH_FAILURE))
        self._fetches["failed" if has_failed else "succeeded"] += 1

    async def run_housekeeping(self) -> None:
        """Once the core has opened the sandboxes of all that it knows."""
        await asyncio.gather(self._keep_room(), self._disk.run(), self._usage.run(), self._prune_old_images())

    async def _keep_room(self) -> None:
        strangers = self._pids.keys() - self._containers.keys()
        while strangers := strangers & self._pids.keys():  # The core kills them. Their sandboxes look finished.
            await asyncio.sleep(END_POLL_SECONDS)
        await asyncio.gather(self.collector.run(), self._pressure.run())

    async def prune_images(self, excluded: Iterable[str] = (), *, unused_for: float = 0) -> None:
        """Remove the images that no container uses, but for those of these names."""
        try:
            spared = {str(image_store.parse_name(name)) for name in excluded}
        except request.ProvisionError as error:
            raise InvalidError(f"Nothing was pruned: {error}") from None
        arguments = self._settings.images, self._scratch.root, spared, unused_for
        for path in await asyncio.to_thread(image_store.prune, *arguments):
            await remove_in_background(path)

    async def _prune_old_images(self) -> None:
        while True:
            await asyncio.sleep(self._settings.gc_interval)
            with contextlib.suppress(OSError):  # The next round tries again.
                await self.prune_images(unused_for=self.collector.max_age())

    async def _drop_caches(self) -> None:
        await asyncio.to_thread(fetch_cache.empty, self._settings.fetch)
        with contextlib.suppress(OSError):
            await self.prune_images()
        await self._trash.settled(EVICTION_SECONDS)

    async def _evict_and_remove(self, reasons: Mapping[str, str], log_bytes: float) -> None:
        victims = [self._containers[key] for key in reasons if key in self._containers]
        for key, reason in reasons.items():
            log.warning("ending a container because the disk is low", container=key, reason=reason)
            self._evict(key, reason)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EVICTION_SECONDS):
                while reasons.keys() & self._containers.keys():
                    await asyncio.sleep(END_POLL_SECONDS)
        for victim in victims:
            if any(sandbox.way[0] == victim.sandbox.path for sandbox in self.sandboxes.live.values()):
                continue
            if victim.run.agent_id:
                await self.collector.strip(victim.sandbox.path, log_bytes)
            else:  # A standalone container may be launched again at any moment, in the same sandbox.
                with contextlib.suppress(HostError):
                    self.remove_sandbox(victim.run)
        await self._trash.settled(EVICTION_SECONDS)

    # The core's side.

    def sandbox_path(self, run: Run) -> str:
        return self.sandboxes.path(run)

    def open_sandbox(self, run: Run, user: str | None) -> None:
        key = run.container_id
        try:
            self.sandboxes.open(run, user)
        finally:
            if sandbox := self.sandboxes.live.get(key):
                notes = self.supervisor.notes.pop(key, {} if key in self._pids else None)
                found = None if notes is None else msgspec.convert(notes, Notes)
                if parent := self._containers.get(run.parent):
                    parent.has_members = True
                self._containers[key] = Container(run, sandbox, parent, notes=found)
        self._hold_volumes(self._containers[key])

    def name_task(self, run: Run, task_id: str) -> None:
        self.sandboxes.name_task(run, task_id)

    def attach_volumes(self, run: Run, volumes: Mapping[str, Volume]) -> None:
        if container := self._containers.get(run.container_id):
            self.sandboxes.attach(run, {place: self.volumes.path(volume) for place, volume in volumes.items()})
            self._hold_volumes(container)

    def close_sandbox(self, run: Run) -> None:
        if container := self._containers.pop(run.container_id, None):
            if run.agent_id and not run.parent:  # First, or a search under way could see it finished and old.
                self.collector.retire(container.sandbox.path)
            self.sandboxes.close(run)
            self.volumes.release(run.container_id)
            self.gpus.release(run.container_id)

    def remove_sandbox(self, run: Run) -> None:
        """It is moved away first, so that its name is free at once."""
        with host_errors("remove the sandbox"), self._scratch.trash() as trash:
            self.sandboxes.move_out(run, trash)

    def stderr_tail(self, run: Run) -> str:
        top, *names = self.sandboxes.anchored_path(run)
        with contextlib.suppress(OfferdError, OSError), open_regular(top, [*names, "stderr"]) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - STDERR_TAIL_BYTES))
            return file.read(STDERR_TAIL_BYTES).decode(errors="replace").strip()
        return ""

    def allot(self, run: Run, allotment: Allotment) -> None:
        container = self._containers.get(run.container_id)
        if container is None or container.allotment == allotment:
            return
        if container.notes:
            self._launcher.check_change(container, allotment)
        container.allotment = allotment
        if container.notes or container.has_members:
            self.supervisor.request("limit", key=run.container_id, limits=limits_of(allotment, self._settings))

    def launch(self, run: Run, command: ProcessSpec) -> None:
        key = run.container_id
        layout = self.supervisor.layout_of(key, run.parent)
        self._request(key, run, command, lambda container: self._launcher.plan(container, command, layout))

    def launch_inside(self, key: str, run: Run, command: ProcessSpec) -> None:
        self._request(key, run, command, lambda container: self._launcher.plan_inside(key, container, command))

    def signal(self, key: str, number: int) -> None:
        self.supervisor.request("signal", key=key, number=number)

    def forget(self, key: str) -> None:
        self.supervisor.request("forget", key=key)
        self.gpus.release(key)
        self._scratch.drop(key)

    def statistics(self, run: Run) -> ResourceStatistics:
        key = run.container_id
        allotment = container.allotment if (container := self._containers.get(key)) else Allotment()
        found = statistics.allotted(allotment, limits_of(allotment, self._settings), self._disk.used.get(key))
        if container:
            statistics.add_usage(found, self.supervisor.layout_of(key), container.group, self._sessions(container))
        return found

    def change_volumes(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        self.volumes.change(created, destroyed)

    def _hold_volumes(self, container: Container) -> None:
        """A nested container can be given its parent's. Raises `HostError`."""
        paths = {path for it in (container, container.parent) if it for path in it.sandbox.links.values()}
        if paths:
            has_image = bool(container.notes and container.notes.has_image)
            self.volumes.hold(container.run.container_id, paths, Holder(container.sandbox.owner[0], has_image))
        else:
            self.volumes.release(container.run.container_id)

    def _request(self, key: str, run: Run, command: ProcessSpec, make_plan: Callable[[Container], Plan]) -> None:
        try:
            if run.container_id not in self._containers:
                raise HostError("its container has ended")
            plan = make_plan(self._containers[run.container_id])
            self._hold_volumes(self._containers[run.container_id])
            if plan.is_queued and command.info.uris:
                self._fetching.add(key)
        except HostError as error:  # The supervisor reports it, so that it is in order with all else.
            plan = Plan(key, "", [], {}, [], 0, refusal=str(error))
        defaults = Plan._field_defaults
        self.supervisor.request("launch", **{k: v for k, v in plan._asdict().items() if k not in defaults or v})

    def _sessions(self, container: Container) -> Iterator[int]:
        members = (
            (container,) if container.notes else (it for it in self._containers.values() if it.parent is container)
        )
        yield from filter(None, (self._pids.get(member.run.container_id) for member in members))

    def _quotas(self) -> Iterator[Quota]:
        families: dict[str, list[Container]] = {}
        for key, container in self._containers.items():
            families.setdefault(container.run.parent or key, []).append(container)
        in_image = self._settings.images.sandbox_directory
        for top, family in families.items():
            yield from quotas_of(family, self.supervisor.layout_of(top), self._pids, self._scratch, in_image)

    def _evict(self, key: str, cause: str) -> None:
        self.supervisor.request("evict", key=key, limitation="disk", error=cause)
