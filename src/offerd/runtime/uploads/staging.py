"""Holds a launch back until its upload is copied into its sandbox. This is done in threads, and starts no process.

An environment is built by a provisioner. Of the launches that need the same one, one goes ahead and the rest wait here.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from offerd.agent.host import HostError, ProcessSpec
from offerd.archive import unpacking_steps
from offerd.model.errors import OfferdError
from offerd.model.uploads import FOLDER
from offerd.runtime.container import HostContainer
from offerd.runtime.filesystem.background import run_to_end
from offerd.runtime.isolation.limits import enforced_disk, to_bytes
from offerd.runtime.launch.scratch import ScratchDirectories
from offerd.runtime.launch.uploads import archives_in, environments_in, wanted_uploads
from offerd.runtime.provisioner.bounds import DiskAllowance, check_task_disk
from offerd.runtime.provisioner.request import BUILD_FAILURE, EnvironmentRequest
from offerd.runtime.sandboxes.directories import Sandbox, container_path_names
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.uploads.downloads import Downloads
from offerd.runtime.uploads.reader import UploadReader

COPIES_AT_ONCE = 4  # For each framework. With more, all of its tasks would start late, and others' too.


@dataclass
class _Launch:
    work: asyncio.Task[None] = field(init=False)
    error: str | None = None  # Empty once the launch may go on.
    paths: set[Path] = field(default_factory=set)  # What it needs of the agent's uploads and environments.
    builds: str = ""  # The directory of the environment that other launches wait for this one to build.


class Staging:
    def __init__(
        self, settings: RuntimeSettings, scratch: ScratchDirectories, containers: Mapping[str, HostContainer]
    ) -> None:
        self._settings, self._scratch, self._containers = settings, scratch, containers
        self.reader = UploadReader()
        self._downloads = Downloads(settings, self.reader)
        self._launches: dict[str, _Launch] = {}  # By key, until the process has started or ended.
        self._copying: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()  # By framework.
        self._builds: dict[str, asyncio.Future[str]] = {}  # By directory. Each gives the error of the launch, if any.

    def is_ready(self, key: str, spec: ProcessSpec, on_ready: Callable[[str], object]) -> bool:
        """Begin the work for a launch, unless that is done. Once it is, `check` says whether it has failed."""
        if key not in self._launches and key in self._containers:
            launch = self._launches[key] = _Launch()
            launch.work = asyncio.create_task(self._stage(launch, self._containers[key], spec, on_ready))
            launch.work.add_done_callback(lambda it: it.cancelled() or it.result())  # Makes a bug known at once.
        return key not in self._launches or self._launches[key].error is not None

    def check(self, key: str) -> None:
        if (launch := self._launches.get(key)) and launch.error:
            raise HostError(launch.error)

    def release(self, key: str, error: str = "") -> None:
        """The process has started or ended, or the launch has been called off."""
        if launch := self._launches.pop(key, None):
            launch.work.cancel()
            if launch.builds:
                self._builds.pop(launch.builds).set_result(error)

    def prune(self, unused_for: float) -> None:
        """Remove the uploads and environments that no container has used for so long. Raises `OSError`."""
        in_use = {path for it in self._launches.values() for path in it.paths}
        in_use |= {Path(it.notes.environment) for it in self._containers.values() if it.notes and it.notes.environment}
        for path in [*archives_in(self._settings).glob("*"), *environments_in(self._settings).glob("*")]:
            if path.with_suffix("") in in_use:
                os.utime(path)
            elif time.time() - path.lstat().st_mtime >= unused_for:
                with self._scratch.trash() as trash:
                    trash.mkdir()
                    path.rename(trash / path.name)

    async def _stage(
        self, launch: _Launch, container: HostContainer, spec: ProcessSpec, on_ready: Callable[[str], object]
    ) -> None:
        try:
            await self._bring(launch, container, spec)
            launch.error = ""
        except OfferdError as error:
            launch.error = str(error)
        on_ready(container.run.container_id)

    async def _bring(self, launch: _Launch, container: HostContainer, spec: ProcessSpec) -> None:
        settings, framework_id = self._settings, container.run.framework_id
        folder, requirements, environment = wanted_uploads(settings, container, spec)
        launch.paths = {it.path(settings) for it in (folder, requirements) if it}
        if folder:
            archive = await self._downloads.get(folder, framework_id)
            disk = enforced_disk((container.parent or container).allotment, settings) if settings.enforces_disk else 0
            async with self._copying.setdefault(framework_id, asyncio.Semaphore(COPIES_AT_ONCE)):
                await run_to_end(_copying_steps(archive, container.sandbox, [*container.sandbox.links], to_bytes(disk)))
        if requirements and environment:
            launch.paths |= {Path(environment.directory), Path(environment.cache)}
            with contextlib.suppress(OSError):
                os.utime(environment.directory)
            if not environment.is_built_on_host():
                await self._downloads.get(requirements, framework_id)
                await self._await_turn(launch, environment)

    async def _await_turn(self, launch: _Launch, environment: EnvironmentRequest) -> None:
        """Return once the environment has been built, or this launch is to build it."""
        while build := self._builds.get(environment.directory):
            if (error := await asyncio.shield(build)).startswith(BUILD_FAILURE):
                raise HostError(error)  # To try once more for each task that waits could take hours.
        if not (environment.is_built_on_host() or environment.is_built_for_an_image()):
            launch.builds, self._builds[environment.directory] = environment.directory, asyncio.Future()


def _copying_steps(archive: Path, sandbox: Sandbox, volumes: list[str], disk: int) -> Iterator[None]:
    """`volumes` are in the sandbox, and get links from the copy. `disk` is the task's in bytes, or 0 for no limit."""
    try:
        check_task_disk(size := archive.stat().st_size, disk)
        with sandbox.open_directory([]) as directory:
            DiskAllowance(directory, disk).spend(size)
            yield from unpacking_steps(archive, directory, FOLDER, sandbox.owner if sandbox.account else None)
        with sandbox.open_directory([FOLDER]) as directory:
            for name in {container_path_names(place)[0] for place in volumes}:
                try:
                    os.symlink(f"../{name}", name, dir_fd=directory)
                except FileExistsError:
                    raise HostError(f"it has '{name}', which is the path of a volume; rename one of them") from None
    except (OfferdError, OSError) as error:
        raise HostError(f"cannot copy the upload into the sandbox: {error}") from None
