"""Turns the core's commands into plans for the supervisor."""

import os
import resource
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from offerd.agent.allotments import Allotment
from offerd.agent.host import HostError, ProcessSpec, Run
from offerd.runtime.filesystem.confined import host_errors
from offerd.runtime.isolation.gpus import Gpus
from offerd.runtime.isolation.limits import limits_of, memory_bytes
from offerd.runtime.launch import container_info
from offerd.runtime.launch.scratch import Scratch
from offerd.runtime.provisioner import request
from offerd.runtime.sandboxes.directories import Sandbox
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.groups import MEGABYTE, UNLIMITED
from offerd.runtime.supervisor.cgroups.layout import Layout
from offerd.runtime.supervisor.protocol import ERROR_FILE, PID_FILE, Mount, Plan, Way
from offerd.wire.proto import mesos_pb2 as pb

UNROTATED_VARIABLE = "OFFERD_KEEP_LOGS"
_NO_OPTIONS = pb.ContainerInfo(type=pb.ContainerInfo.MESOS)


class Notes(msgspec.Struct, omit_defaults=True):
    """How a container was started. The supervisor keeps this for the next agent."""

    gpus: list[str] = []
    mounts: list[Mount] = []
    has_image: bool = False
    has_volumes: bool = False  # Mounts of the framework's choosing.


@dataclass(slots=True)
class Container:
    run: Run
    sandbox: Sandbox
    parent: "Container | None"
    allotment: Allotment = field(default_factory=Allotment)
    notes: Notes | None = None  # None until it has a process.
    has_members: bool = False  # Containers have been nested in it, so it may have a cgroup without a process.

    @property
    def group(self) -> str:
        return f"{self.run.parent}/{self.run.container_id}".lstrip("/")


class Launcher:
    def __init__(self, settings: RuntimeSettings, gpus: Gpus, scratch: Scratch) -> None:
        self._settings = settings
        self._gpus = gpus
        self._scratch = scratch

    def plan(self, container: Container, command: ProcessSpec, layout: Layout) -> Plan:
        """Raises `HostError`."""
        key, parent = container.run.container_id, container.parent
        wishes = command.container or _NO_OPTIONS
        if command.container:
            container_info.check_supported(wishes, has_terminal=bool(command.stdio))
        image = container_info.image_of(wishes)
        gpus = self._take_gpus(container)
        mounts = ([] if image else self._gpus.barriers(gpus)) + self._mounts(container, wishes, has_image=bool(image))
        notes = container.notes = Notes(gpus, mounts, bool(image), has_volumes=bool(wishes.volumes))
        plan = self._basics(key, container, command)._replace(
            limits=limits_of(container.allotment, self._settings),
            parent=container.run.parent,
            parent_limits=limits_of(parent.allotment, self._settings) if parent else None,
            mounts=mounts,
            notes=notes,
        )
        engine = self._engine_order(image, plan, container, command, layout) if image else None
        return self._with_prelude(plan, container, command, layout, engine)

    def plan_inside(self, key: str, container: Container, command: ProcessSpec) -> Plan:
        """Raises `HostError`."""
        notes = container.notes or Notes()
        plan = self._basics(key, container, command)._replace(
            parent=container.run.container_id,
            parent_limits=limits_of(container.allotment, self._settings),
            mounts=() if notes.has_image else notes.mounts,
            stdio=command.stdio or [os.devnull] * 3,
        )
        if notes.has_image:
            return self._through_runc(plan, container, command)
        return self._with_prelude(plan, container, command, None, None)

    def check_change(self, container: Container, allotment: Allotment) -> None:
        """A process that runs keeps the mounts and the environment that it started with. Raises `HostError`."""
        assert container.notes
        for share in allotment.volumes:
            place = container.sandbox.links.get(share.place)
            mount = str(place), os.ST_RDONLY * share.read_only
            shown = [(target, flags) for _, target, flags in container.notes.mounts if target == str(place)]
            if place and mount not in shown and (shown or share.read_only or container.notes.has_image):
                raise HostError(
                    f"the volume at '{share.place}' needs a mount, which a running executor cannot be given"
                )
        if not (container.parent and container.parent.notes):
            self._gpus.resize(container.run.container_id, int(allotment.gpus), container.notes.gpus)

    def _basics(self, key: str, container: Container, command: ProcessSpec) -> Plan:
        settings = self._settings
        rotates = settings.log_bytes and UNROTATED_VARIABLE not in command.environment
        rlimits = {resource.RLIMIT_NOFILE: (resource.RLIMIT_NOFILE, *settings.open_files)}
        if settings.user_pids:
            rlimits[resource.RLIMIT_NPROC] = resource.RLIMIT_NPROC, settings.user_pids, settings.user_pids
        if command.container:
            rlimits |= {limit[0]: limit for limit in container_info.rlimits_of(command.container)}
        notes = container.notes or Notes()
        return Plan(
            key=key,
            program=command.program,
            argv=command.argv,
            environment={**command.environment, **self._gpus.environment(notes.gpus)},
            sandbox=container.sandbox.way,
            survives=command.survives,
            user=container.sandbox.account,
            rlimits=list(rlimits.values()),
            # Or any user could become root, by mounting a file of their own on /etc/passwd and running `su`.
            no_new_privileges=notes.has_volumes and container.sandbox.account is not None,
            stdio=command.stdio,
            rotation=(settings.log_bytes, settings.log_files) if rotates else None,
        )

    def _take_gpus(self, container: Container) -> list[str]:
        if container.parent and container.parent.notes:  # An executor shares out its own.
            return container.parent.notes.gpus
        return self._gpus.take(container.run.container_id, int(container.allotment.gpus))

    def _mounts(self, container: Container, wishes: pb.ContainerInfo, *, has_image: bool) -> list[Mount]:
        """A persistent volume is a link in the sandbox, so in an image it appears at the path that it has outside."""
        sandbox, parent = container.sandbox, container.parent
        shares = [share for it in (container, parent) if it for share in it.allotment.volumes if share.read_only]
        links = {**(parent.sandbox.links if parent else {}), **sandbox.links}
        protected = {os.path.realpath(links[share.place]) for share in shares if share.place in links}
        if (protected or wishes.volumes) and os.geteuid():
            raise HostError("read-only volumes and container.volumes need an agent that runs as root")
        mounts: list[Mount] = [
            ([real], str(volume), os.ST_RDONLY * (real in protected))
            for volume in links.values()
            if (real := os.path.realpath(volume)) in protected or has_image
        ]
        shown_at = self._settings.images.sandbox_directory if has_image else sandbox.path
        for source, target, flags in container_info.mounts_of(
            wishes, sandbox, parent.sandbox if parent else None, shown_at
        ):
            mounts.append((source, target, flags | os.ST_RDONLY * _is_within(source, protected)))
        return mounts

    def _engine_order(
        self, image: request.Image, plan: Plan, container: Container, command: ProcessSpec, layout: Layout
    ) -> request.Engine:
        if os.geteuid() or not layout.roots:
            raise HostError("images need an agent that runs as root and has cgroups")
        if missing := [name for name in ("runc", "skopeo", "umoci") if not shutil.which(name)]:
            raise HostError(f"images need programs that this agent lacks; install {', '.join(missing)}")
        assert command.container and container.notes
        info, wishes = command.info, command.container
        inner = layout.engine_group(plan.key)
        return request.Engine(
            settings=self._settings.images,
            image=image,
            shell=info.shell,
            value=info.value,
            arguments=info.arguments[:],
            names_user=info.HasField("user"),
            defaults=plan.environment,
            environment=self._in_image(plan, command),
            mounts=plan.mounts,
            rlimits={
                name: limit[1:]
                for limit in plan.rlimits
                for name, it in container_info.RLIMITS.items()
                if it == limit[0]
            },
            devices=self._gpus.devices(container.notes.gpus),
            hostname=wishes.hostname,
            shm_megabytes=wishes.linux_info.shm_size,
            labels=dict(it.value.partition("=")[::2] for it in wishes.docker.parameters),
            cgroup=f"{layout.directories[0].removeprefix(layout.mount)}/{container.group}/{inner}"
            if layout.mount
            else inner,
            join_files=[] if layout.mount else layout.join_files(container.group),
            oom_score=(plan.parent_limits or plan.limits or {}).get("oom_score", 0),
        )

    def _in_image(self, plan: Plan, command: ProcessSpec) -> dict[str, str]:
        """The variables that win over those of an image."""
        named = {variable.name for variable in command.info.environment.variables}
        named |= self._gpus.environment(()).keys()
        chosen = {name: value for name, value in plan.environment.items() if name in named or name.startswith("MESOS_")}
        return chosen | {"MESOS_SANDBOX": self._settings.images.sandbox_directory}

    def _with_prelude(
        self,
        plan: Plan,
        container: Container,
        command: ProcessSpec,
        layout: Layout | None,
        engine: request.Engine | None,
    ) -> Plan:
        if not (engine or plan.program):
            raise HostError("the command has no value, and there is no image with an entry point")
        if not (engine or command.info.uris):
            return plan
        holder = container.parent or container
        read_only = {share.place for share in container.allotment.volumes if share.read_only}
        disk = holder.allotment.disk + sum(share.size for share in container.allotment.volumes if not share.read_only)
        order = request.Order(
            key=plan.key,
            sandbox=plan.sandbox,
            volumes=[str(volume) for place, volume in container.sandbox.links.items() if place not in read_only],
            user=plan.user,
            fetch=self._settings.fetch,
            uris=[
                request.Uri(uri.value, uri.executable, uri.extract, uri.cache, uri.output_file)
                for uri in command.info.uris
            ],
            engine=engine,
            join_files=layout.preparing.join_files("") if layout else [],
            mem=memory_bytes(container.allotment.mem or holder.allotment.mem),
            disk=int(min(disk * MEGABYTE, UNLIMITED)) if holder.allotment.disk and self._settings.enforces_disk else 0,
        )
        scratch = self._scratch.make(plan.key, {request.ORDER_FILE: msgspec.json.encode(order)})
        return plan._replace(
            program="" if engine else plan.program,
            prelude=[sys.executable, "-P", "-Xutf8", "-m", "offerd.runtime.provisioner", str(scratch)],
            prelude_environment={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            scratch=str(scratch),
            is_queued=True,
            tenant=(container.allotment.role, container.run.framework_id),
        )

    def _through_runc(self, plan: Plan, container: Container, command: ProcessSpec) -> Plan:
        """The process is like the container's own. It is described in a file, since any user can read arguments."""
        key = container.run.container_id
        has_terminal = bool(command.stdio and os.path.realpath(command.stdio[0]).startswith("/dev/pts/"))
        with host_errors("read how the container was started"):
            process = msgspec.json.decode((self._scratch.root / key / "config.json").read_bytes())["process"]
        variables = dict(entry.partition("=")[::2] for entry in process["env"]) | self._in_image(plan, command)
        process |= {"args": [command.program, *command.argv[1:]], "terminal": has_terminal}
        process["env"] = [f"{name}={value}" for name, value in variables.items()]
        scratch = self._scratch.make(plan.key, {"process.json": msgspec.json.encode(process)})
        runc = shutil.which("runc") or "runc"
        start = [
            runc,
            "--root",
            f"{self._scratch.root / key}/{request.ENGINE_STATE}",
            "--log",
            f"{scratch}/{ERROR_FILE}",
            "exec",
        ]
        rest = [f"--process={scratch}/process.json", key]
        plan = plan._replace(
            user=None, no_new_privileges=False, environment={"PATH": os.environ.get("PATH", os.defpath)}
        )
        if has_terminal:
            return plan._replace(program=runc, argv=[*start, *rest])  # It stays, to copy the terminal.
        prelude = [*start, "--detach", f"--pid-file={scratch}/{PID_FILE}", *rest]
        return plan._replace(program="", prelude=prelude, prelude_environment=plan.environment, scratch=str(scratch))


def _is_within(way: Way, directories: Iterable[str]) -> bool:
    return any(map(Path(*way).is_relative_to, directories))
