"""`LinuxHost` carries out the calls of the agent's core, which `agent.host.Host` describes, on the real machine."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from offerd.agent.allotments import Allotment
from offerd.agent.host import HostError, ProcessReport, ProcessSpec, Run, Volume
from offerd.agent.views import metrics
from offerd.model.errors import OfferdError
from offerd.model.metrics import Sample, Samples
from offerd.runtime.container import HostContainer, LaunchNotes
from offerd.runtime.disk.manager import DiskManager
from offerd.runtime.filesystem.free_space import UNITS, FileSystem
from offerd.runtime.isolation import statistics
from offerd.runtime.isolation.gpus import Gpus
from offerd.runtime.isolation.limits import check_enforceable, limits_of
from offerd.runtime.isolation.usage_watch import UsageWatch
from offerd.runtime.launch import secrets
from offerd.runtime.launch.planner import LaunchPlanner
from offerd.runtime.launch.uploads import wants_uploads
from offerd.runtime.network.manager import Networks
from offerd.runtime.provisioner import request
from offerd.runtime.provisioner.fetcher import fetch_cache
from offerd.runtime.provisioner.images import image_store
from offerd.runtime.sandboxes.directories import Sandboxes
from offerd.runtime.sandboxes.files import log_sizes_in, open_regular
from offerd.runtime.sandboxes.volumes import Volumes, VolumeUser
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.protocol import EPILOGUE_NAME, LaunchPlan
from offerd.runtime.supervisor_client import SupervisorClient
from offerd.store.padded import PaddedDatabase
from offerd.store.sqlite import Database
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

STDERR_TAIL_BYTES = 1024


class LinuxHost:
    def __init__(self, settings: RuntimeSettings, gpus: Gpus) -> None:
        self._settings, self.gpus = settings, gpus
        self._containers: dict[str, HostContainer] = {}
        self._pids: dict[str, int] = {}  # The PID of each process that has not ended, by key. 0 until it starts.
        self.sandboxes = Sandboxes(settings.work_dir)
        self.supervisor = SupervisorClient(
            settings.work_dir / "supervisor", settings.hierarchy, settings.cgroups_parent
        )
        self.disk = DiskManager(settings, self.supervisor, self.sandboxes, self._containers, self._pids)
        self.staging = self.disk.staging
        self.volumes = Volumes(settings.work_dir, self.disk.trash)
        epilogue = settings.work_dir / "supervisor" / EPILOGUE_NAME
        self._networks = Networks(settings.work_dir, epilogue, settings.network, self._launch_waiting)
        self._waiting: dict[str, tuple[Run, ProcessSpec]] = {}  # By key, launches that wait for a network or an upload.
        self._prepared: dict[str, LaunchPlan] = {}  # By key, from `prepare` until `launch`.
        self._planner = LaunchPlanner(settings, gpus, self.disk.scratch, self._networks, self._pids)
        self._usage = UsageWatch(settings, self.supervisor, self._containers, self._pids)
        self._has_connected = False
        self._fetching: set[str] = set()
        self._fetches = {"succeeded": 0, "failed": 0}

    # What the daemon calls.

    def open_store(self, path: Path) -> Database:
        """The caller must hold the work directory's lock."""
        return PaddedDatabase(path, self.disk.reserve.release_if_needed)

    async def connect(self) -> list[ProcessReport]:
        """Reach the supervisor, and return every process that it knows."""
        self.disk.reserve.release_if_needed()
        try:
            reports = await self.supervisor.connect()
        except (OfferdError, OSError) as error:
            if not any(map(FileSystem.at(self._settings.work_dir).is_nearly_full, UNITS)):
                raise
            raise OfferdError(
                f"The disk of {self._settings.work_dir} is full. Free some space, and start the agent again. {error}"
            ) from error
        self._pids.clear()
        for report in reports:
            self._on_report(report)
        self._fetches["failed"] += len(self._fetching - self._pids.keys())  # These were lost with a journal.
        self._fetching &= self._pids.keys()
        for key, notes in self.supervisor.notes.items():
            self.gpus.restore(key, msgspec.convert(notes, LaunchNotes).gpus)
        if not self._has_connected:
            self._has_connected = True
            check_enforceable(self.supervisor.layout, self._settings)
            fetch_cache.empty(self._settings.fetch)
            secrets.warn_if_open(self._settings.secrets)
            self.disk.scratch.recover(self._pids)
            self._networks.recover()
        return reports + [ProcessReport(key, pid=0, running=True) for key in self._waiting]

    async def listen(self, on_report: Callable[[ProcessReport], None]) -> None:
        """Pass reports on until the supervisor dies."""
        await self.supervisor.listen(lambda report: on_report(self._on_report(report)))

    def _on_report(self, report: ProcessReport) -> ProcessReport:
        self._pids[report.key] = report.pid
        if report.cgroup and (container := self._containers.get(report.key)):
            container.cgroup = report.cgroup
        if report.pid or not report.running:
            self.staging.release(report.key, report.error)
        if report.key in self._fetching and (report.pid or not report.running):
            self._count_fetch(report)
        if report.pid and report.key in self.disk.scratch.keys:
            report = replace(report, image_digest=image_store.digest_in(self.disk.scratch.root / report.key))
        if not report.running:
            del self._pids[report.key]
            self.gpus.release(report.key)
            self.disk.scratch.drop(report.key)
        return self._usage.explain_limitation(report) if report.limitation else report

    def open_socket(self, key: str, family: int) -> socket.socket:
        """Make a TCP socket in the network of an open container. Raises `HostError` or `OSError`."""
        return self._networks.open_socket(self._containers[key].run, family)

    def metrics(self) -> Samples:
        collector, fetch, fetcher = self.disk.collector, self._settings.fetch, "containerizer/fetcher"
        yield Sample("slave/executor_directory_max_allowed_age_secs", collector.max_age(), metrics.SANDBOX_AGE)
        yield Sample(f"{fetcher}/cache_size_total_bytes", fetch.cache_bytes, metrics.CACHE_CAPACITY)
        yield Sample(f"{fetcher}/cache_size_used_bytes", fetch_cache.used_bytes(fetch), metrics.CACHE_USED)
        for name, count in self._fetches.items():
            yield Sample(f"{fetcher}/task_fetches_{name}", count, metrics.FETCHES, (name,))
        for name, count in collector.removals().items():
            family, labels = (metrics.SANDBOXES_KEPT, ()) if name == "pending" else (metrics.REMOVALS, (name,))
            yield Sample(f"gc/path_removals_{name}", count, family, labels)

    def _count_fetch(self, report: ProcessReport) -> None:
        """A fetch that a kill cut short has failed, as in Mesos. A program that cannot run is not the fetch's fault."""
        self._fetching.remove(report.key)
        has_failed = not report.pid and (report.status is not None or report.error.startswith(request.FETCH_FAILURE))
        self._fetches["failed" if has_failed else "succeeded"] += 1

    async def run_housekeeping(self) -> None:
        """Run the watches and the collector. The core must first open the sandboxes of all the containers it knows."""
        await asyncio.gather(self.disk.run(), self._usage.run(), self._networks.run(self._containers))

    # What the core calls.

    def sandbox_path(self, run: Run) -> str:
        return self.sandboxes.path(run)

    def open_sandbox(self, run: Run, user: str | None) -> None:
        key = run.container_id
        try:
            self.sandboxes.open(run, user)
        finally:
            if sandbox := self.sandboxes.live.get(key):
                notes = self.supervisor.notes.pop(key, {} if key in self._pids else None)
                found = None if notes is None else msgspec.convert(notes, LaunchNotes)
                if parent := self._containers.get(run.parent):
                    parent.has_nested = True
                cgroup = self.supervisor.cgroup_of(key) or f"{parent.cgroup if parent else run.parent}/{key}"
                self._containers[key] = HostContainer(run, sandbox, parent, cgroup.lstrip("/"), notes=found)
        self._hold_volumes(self._containers[key])

    def name_task(self, run: Run, task_id: str) -> None:
        self.sandboxes.name_task(run, task_id)

    def attach_volumes(self, run: Run, volumes: Mapping[str, Volume]) -> None:
        if container := self._containers.get(run.container_id):
            self.sandboxes.attach(run, {place: self.volumes.path(volume) for place, volume in volumes.items()})
            self._hold_volumes(container)

    def join_networks(self, run: Run, container: pb.ContainerInfo, resources: Iterable[pb.Resource]) -> None:
        self._networks.join(run.container_id, container, resources)

    def network_infos(self, run: Run) -> Sequence[pb.NetworkInfo]:
        return network.infos if (network := self._networks.of(run)) else ()

    def close_sandbox(self, run: Run) -> None:
        if container := self._containers.pop(run.container_id, None):
            if run.agent_id and not run.parent:  # Mark it first, or a search under way could find it finished and old.
                self.disk.collector.mark_finished(container.sandbox.path)
            self.sandboxes.close(run)
            self.volumes.release(run.container_id)
            self.gpus.release(run.container_id)
            self._networks.leave(run.container_id)

    def remove_sandbox(self, run: Run) -> None:
        self.disk.remove_sandbox(run)

    def stderr_tail(self, run: Run) -> str:
        path = [*self.sandboxes.anchored_path(run), "stderr"]
        with contextlib.suppress(OfferdError, OSError), open_regular(path) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - STDERR_TAIL_BYTES))
            return file.read(STDERR_TAIL_BYTES).decode(errors="replace").strip()
        return ""

    def log_sizes(self, run: Run) -> tuple[int, int] | None:
        return None if run.parent else log_sizes_in(self.sandboxes.path(run))

    def allot(self, run: Run, allotment: Allotment) -> None:
        container = self._containers.get(run.container_id)
        if container is None or container.allotment == allotment:
            return
        if container.notes:
            self._planner.check_change(container, allotment)
        container.allotment = allotment
        if container.notes or container.has_nested:
            limits = limits_of(allotment, self._settings, container.notes)
            self.supervisor.request("limit", key=run.container_id, limits=limits)

    def prepare(self, run: Run, spec: ProcessSpec) -> None:
        """Have the supervisor make the process, if it is a plain command that may be brief and has its slot."""
        key, container = run.container_id, self._containers.get(run.container_id)
        if not (container and spec.report_delay) or spec.runs_after or run.parent or wants_uploads(spec):
            return
        if not (container.sandbox.links or container.allotment.gpus):
            with contextlib.suppress(HostError):  # The launch reports it.
                plan = self._prepared[key] = self._planner.plan(container, spec, self.supervisor.layout)
                self._send_plan(plan, "prepare")

    def launch(self, run: Run, spec: ProcessSpec) -> None:
        key = run.container_id
        is_staged = not wants_uploads(spec) or self.staging.is_ready(key, spec, self._launch_staged)
        if not is_staged or ((network := self._networks.of(run)) and network.is_pending):
            self._waiting[key] = run, spec
            return
        if spec.principal:
            self.sandboxes.record_owner(run, spec.principal)
        spec = self._networks.with_addresses(run, spec)
        plan, layout = self._prepared.pop(key, None), self.supervisor.layout_of(key, run.parent)
        self._request_launch(key, run, spec, lambda container: plan or self._planner.plan(container, spec, layout))

    def launch_inside(self, key: str, run: Run, spec: ProcessSpec) -> None:
        spec = self._networks.with_addresses(run, spec)
        self._request_launch(key, run, spec, lambda container: self._planner.plan_inside(key, container, spec))

    def signal(self, key: str, number: int) -> None:
        if self._waiting.pop(key, None):
            self.staging.release(key)
            self._send_plan(LaunchPlan(key, "", [], {}, [], 0, is_killed=True))
        else:
            self.supervisor.request("signal", key=key, number=number)

    def forget(self, key: str) -> None:
        self.supervisor.request("forget", key=key)
        self.staging.release(key)
        self.gpus.release(key)
        self.disk.scratch.drop(key)

    def statistics(self, run: Run) -> ResourceStatistics:
        key = run.container_id
        allotment = container.allotment if (container := self._containers.get(key)) else Allotment()
        disk_used = self.disk.quota_watch.used.get(key)
        limits = limits_of(allotment, self._settings, container.notes if container else None)
        found = statistics.allotted(allotment, limits, disk_used)
        if container:
            statistics.add_usage(found, self.supervisor.layout_of(key), container.cgroup, self._sessions(container))
            self._networks.add_traffic(found, run)
        return found

    def change_volumes(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        self.volumes.change(created, destroyed)

    def _hold_volumes(self, container: HostContainer) -> None:
        """Open the container's volumes, and those of its parent, to its user. Raises `HostError`."""
        paths = {path for it in (container, container.parent) if it for path in it.sandbox.links.values()}
        if paths:
            has_image = bool(container.notes and container.notes.has_image)
            self.volumes.hold(container.run.container_id, paths, VolumeUser(container.sandbox.owner[0], has_image))
        else:
            self.volumes.release(container.run.container_id)

    def _launch_staged(self, key: str) -> None:
        self.launch(*self._waiting.pop(key))

    def _launch_waiting(self) -> None:
        """A network is ready, or has failed. The launches that need another one go on waiting."""
        waiting, self._waiting = self._waiting, {}
        for run, spec in waiting.values():
            self.launch(run, spec)

    def _request_launch(
        self, key: str, run: Run, spec: ProcessSpec, make_plan: Callable[[HostContainer], LaunchPlan]
    ) -> None:
        try:
            if not (container := self._containers.get(run.container_id)):
                raise HostError("its container has ended")
            self.staging.check(key)
            plan = make_plan(container)
            if isinstance(plan.notes, LaunchNotes):
                container.notes = plan.notes
            self._hold_volumes(container)
            if plan.is_queued and spec.info.uris:
                self._fetching.add(key)
        except HostError as error:  # The supervisor reports the failure, so that it comes in order with other reports.
            plan = LaunchPlan(key, "", [], {}, [], 0, refusal=str(error))
        self._send_plan(plan)

    def _send_plan(self, plan: LaunchPlan, verb: str = "launch") -> None:
        optional = LaunchPlan._field_defaults
        self.supervisor.request(verb, **{name: it for name, it in plan._asdict().items() if it or name not in optional})

    def _sessions(self, container: HostContainer) -> Iterator[int]:
        nested = (it for it in self._containers.values() if it.parent is container)
        for it in [container] if container.notes else nested:
            if pid := self._pids.get(it.run.container_id):
                yield pid
