"""Connects the disk's watches and the collector to the containers that run, and frees space when they ask for it."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import structlog

from offerd.agent.host import HostError, Run
from offerd.model.errors import InvalidError
from offerd.runtime.container import HostContainer
from offerd.runtime.disk.pressure import DiskPressure, DiskReserve
from offerd.runtime.disk.quota_watch import QuotaWatch
from offerd.runtime.disk.usage import DiskQuota
from offerd.runtime.filesystem.background import Trash, remove_in_background
from offerd.runtime.filesystem.paths import host_errors
from offerd.runtime.isolation.limits import enforced_disk
from offerd.runtime.isolation.usage import traced_pids
from offerd.runtime.launch.scratch import ScratchDirectories
from offerd.runtime.provisioner.fetcher import fetch_cache
from offerd.runtime.provisioner.images import image_store
from offerd.runtime.provisioner.images.references import parse_name
from offerd.runtime.provisioner.request import UPPER_LAYER, ProvisionError
from offerd.runtime.sandboxes.collector import SandboxCollector
from offerd.runtime.sandboxes.directories import Sandboxes
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import pids_in
from offerd.runtime.supervisor_client import SupervisorClient
from offerd.runtime.uploads.staging import Staging

log = structlog.get_logger()

END_POLL_SECONDS = 0.01
EVICTION_SECONDS = 10.0  # After so long, the disk is watched again although its space has not come back.


class DiskManager:
    def __init__(
        self,
        settings: RuntimeSettings,
        supervisor: SupervisorClient,
        sandboxes: Sandboxes,
        containers: Mapping[str, HostContainer],
        pids: Mapping[str, int],
    ) -> None:
        self._settings, self._supervisor, self._sandboxes = settings, supervisor, sandboxes
        self._containers, self._pids = containers, pids
        self.trash, self.reserve = Trash(), DiskReserve(settings.work_dir)
        self.scratch = ScratchDirectories(settings.work_dir, self.trash)
        self.staging = Staging(settings, self.scratch, containers)
        on_excess = self._evict if settings.enforces_disk else None
        self.quota_watch = QuotaWatch(settings.disk_watch_interval, self._quotas, on_excess)
        self.collector = SandboxCollector(
            sandboxes.root,
            sandboxes.live,
            delay=settings.gc_delay,
            headroom=settings.gc_headroom,
            interval=settings.gc_interval,
        )
        self._pressure = DiskPressure(
            settings.work_dir,
            self.collector,
            self.reserve,
            quotas=self._quotas,
            is_idle=lambda: not containers,
            measure_slowly=self.quota_watch.measure_slowly,
            drop_caches=self._drop_caches,
            evict=self._evict_and_remove,
        )

    async def run(self) -> None:
        await asyncio.gather(self._free_space(), self.quota_watch.run(), self._prune_caches())

    def remove_sandbox(self, run: Run) -> None:
        """The sandbox is moved away first, so that its name is free at once."""
        with host_errors("remove the sandbox"), self.scratch.trash() as trash:
            self._sandboxes.move_out(run, trash)

    async def prune_images(self, excluded: Iterable[str] = (), *, unused_for: float = 0) -> None:
        """Remove the images that no container uses, except for those that `excluded` names."""
        try:
            kept = {str(parse_name(name)) for name in excluded}
        except ProvisionError as error:
            raise InvalidError(f"Nothing was pruned: {error}") from None
        arguments = self._settings.images, self.scratch.root, kept, unused_for
        for path in await asyncio.to_thread(image_store.prune, *arguments):
            await remove_in_background(path)

    async def _free_space(self) -> None:
        unknown = self._pids.keys() - self._containers.keys()
        while unknown := unknown & self._pids.keys():  # The core kills these. Their sandboxes would look finished.
            await asyncio.sleep(END_POLL_SECONDS)
        await asyncio.gather(self.collector.run(), self._pressure.run())

    async def _prune_caches(self) -> None:
        while True:
            await asyncio.sleep(self._settings.gc_interval)
            with contextlib.suppress(OSError):  # The next round tries again.
                self.staging.prune(self.collector.max_age())
                await self.prune_images(unused_for=self.collector.max_age())

    async def _drop_caches(self) -> None:
        await asyncio.to_thread(fetch_cache.empty, self._settings.fetch)
        with contextlib.suppress(OSError):
            self.staging.prune(0)
        with contextlib.suppress(OSError):
            await self.prune_images()
        await self.trash.wait_until_empty(EVICTION_SECONDS)

    def _evict(self, key: str, cause: str) -> None:
        self._supervisor.request("evict", key=key, limitation="disk", error=cause)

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
            if any(sandbox.anchored_path[0] == victim.sandbox.path for sandbox in self._sandboxes.live.values()):
                continue
            if victim.run.agent_id:
                await self.collector.strip(victim.sandbox.path, log_bytes)
            else:  # A standalone container may be launched again at any moment, in the same sandbox.
                with contextlib.suppress(HostError):
                    self.remove_sandbox(victim.run)
        await self.trash.wait_until_empty(EVICTION_SECONDS)

    def _quotas(self) -> Iterator[DiskQuota]:
        by_top_level: dict[str, list[HostContainer]] = {}
        for key, container in self._containers.items():
            by_top_level.setdefault(container.run.parent or key, []).append(container)
        for top, containers in by_top_level.items():
            yield from self._quotas_of(top, containers)

    def _quotas_of(self, top: str, containers: Sequence[HostContainer]) -> Iterator[DiskQuota]:
        """`containers` are the top-level container `top` and those nested in it, which share its sandbox."""
        keys = [it.run.container_id for it in containers]
        if (layout := self._supervisor.layout_of(top)).roots:
            pids = partial(pids_in, f"{layout.directories[0]}/{top}")
        else:
            sessions = [*filter(None, map(self._pids.get, keys))]
            pids = partial(traced_pids, sessions, [it.sandbox.path for it in containers])
        mounts = [mount for it in containers if it.notes for mount in it.notes.mounts]
        has_image = any(it.notes and it.notes.has_image for it in containers)

        def mounted_at(path: str) -> list[str]:
            return [target for source, target, _ in mounts if source[0] in (path, os.path.realpath(path))]

        for key, container in zip(keys, containers, strict=True):
            sandbox, allotment = container.sandbox, container.allotment
            if not container.run.parent:
                layers = [f"{self.scratch.root}/{it}/{UPPER_LAYER}" for it in keys if it in self.scratch.keys]
                elsewhere = mounted_at(sandbox.path) + [self._settings.images.sandbox_directory] * has_image
                disk = enforced_disk(allotment, self._settings)
                yield DiskQuota(key, "", [sandbox.path, *layers], disk, pids, elsewhere, has_image)
            for share in allotment.volumes:
                if share.place in sandbox.links and not share.read_only:
                    path = str(sandbox.links[share.place])
                    yield DiskQuota(key, share.place, [path], share.size, pids, mounted_at(path))
