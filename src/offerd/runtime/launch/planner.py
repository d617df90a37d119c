"""Turns the core's `ProcessSpec` into a `LaunchPlan` for the supervisor and, if needed, a `ProvisionRequest`."""

import os
import resource
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from offerd.agent.allotments import Allotment
from offerd.agent.host import HostError, ProcessSpec
from offerd.runtime.container import HostContainer, LaunchNotes
from offerd.runtime.filesystem.paths import host_errors
from offerd.runtime.isolation.gpus import Gpus
from offerd.runtime.isolation.limits import limits_of, memory_bytes, to_bytes
from offerd.runtime.launch import container_info
from offerd.runtime.launch.scratch import ScratchDirectories
from offerd.runtime.provisioner import request
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.protocol import ERROR_FILE, PID_FILE, AnchoredPath, LaunchPlan, Mount
from offerd.wire.proto import mesos_pb2 as pb

UNROTATED_VARIABLE = "OFFERD_KEEP_LOGS"
_NO_OPTIONS = pb.ContainerInfo(type=pb.ContainerInfo.MESOS)


class LaunchPlanner:
    def __init__(self, settings: RuntimeSettings, gpus: Gpus, scratch: ScratchDirectories) -> None:
        self._settings, self._gpus, self._scratch = settings, gpus, scratch

    def plan(self, container: HostContainer, spec: ProcessSpec, layout: CgroupLayout) -> LaunchPlan:
        """Plan a container's own process. Raises `HostError`."""
        key, parent = container.run.container_id, container.parent
        options = spec.container or _NO_OPTIONS
        if spec.container:
            container_info.check_supported(options, has_terminal=bool(spec.stdio))
        image = container_info.image_of(options)
        gpus = self._take_gpus(container)
        mounts = [] if image else self._gpus.blocking_mounts(gpus)
        mounts += self._mounts(container, options, has_image=bool(image))
        notes = LaunchNotes(gpus, mounts, bool(image), has_volumes=bool(options.volumes))
        plan = self._common_plan(key, container, notes, spec)._replace(
            limits=limits_of(container.allotment, self._settings),
            parent=container.run.parent,
            parent_limits=limits_of(parent.allotment, self._settings) if parent else None,
            mounts=mounts,
            notes=notes,
        )
        runc = self._runc_request(image, plan, container, spec, layout) if image else None
        return self._with_provisioner(plan, container, spec, layout, runc)

    def plan_inside(self, key: str, container: HostContainer, spec: ProcessSpec) -> LaunchPlan:
        """Plan one more process in a running container, such as a health check. Raises `HostError`."""
        notes = container.notes or LaunchNotes()
        plan = self._common_plan(key, container, notes, spec)._replace(
            parent=container.run.container_id,
            parent_limits=limits_of(container.allotment, self._settings),
            mounts=() if notes.has_image else notes.mounts,
            stdio=spec.stdio or [os.devnull] * 3,
        )
        if notes.has_image:
            return self._plan_runc_exec(plan, container, spec)
        return self._with_provisioner(plan, container, spec)

    def check_change(self, container: HostContainer, allotment: Allotment) -> None:
        """A process that runs keeps the mounts and the environment that it started with. Raises `HostError`."""
        assert container.notes
        for share in allotment.volumes:
            volume = container.sandbox.links.get(share.place)
            mount = str(volume), os.ST_RDONLY * share.read_only
            shown = [(target, flags) for _, target, flags in container.notes.mounts if target == str(volume)]
            if volume and mount not in shown and (shown or share.read_only or container.notes.has_image):
                raise HostError(
                    f"the volume at '{share.place}' needs a mount, which a running executor cannot be given"
                )
        if not (container.parent and container.parent.notes):
            self._gpus.resize(container.run.container_id, int(allotment.gpus), container.notes.gpus)

    def _common_plan(self, key: str, container: HostContainer, notes: LaunchNotes, spec: ProcessSpec) -> LaunchPlan:
        settings = self._settings
        rotates = settings.log_bytes and UNROTATED_VARIABLE not in spec.environment
        rlimits = {resource.RLIMIT_NOFILE: (resource.RLIMIT_NOFILE, *settings.open_files)}
        if settings.user_pids:
            rlimits[resource.RLIMIT_NPROC] = resource.RLIMIT_NPROC, settings.user_pids, settings.user_pids
        if spec.container:
            rlimits |= {limit[0]: limit for limit in container_info.rlimits_of(spec.container)}
        return LaunchPlan(
            key=key,
            program=spec.program,
            argv=spec.argv,
            environment={**spec.environment, **self._gpus.environment(notes.gpus)},
            sandbox=container.sandbox.anchored_path,
            survives=spec.survives,
            user=container.sandbox.account,
            rlimits=list(rlimits.values()),
            # Otherwise any user could become root, by mounting a file of their own on /etc/passwd and running `su`.
            no_new_privileges=notes.has_volumes and container.sandbox.account is not None,
            stdio=spec.stdio,
            rotation=(settings.log_bytes, settings.log_files) if rotates else None,
        )

    def _take_gpus(self, container: HostContainer) -> list[str]:
        if container.parent and container.parent.notes:  # A custom executor shares its GPUs with what is nested in it.
            return container.parent.notes.gpus
        return self._gpus.take(container.run.container_id, int(container.allotment.gpus))

    def _mounts(self, container: HostContainer, options: pb.ContainerInfo, *, has_image: bool) -> list[Mount]:
        """A persistent volume is a link in the sandbox, so in an image it appears at the path that it has outside."""
        sandbox, parent = container.sandbox, container.parent
        shares = [share for it in (container, parent) if it for share in it.allotment.volumes if share.read_only]
        links = {**(parent.sandbox.links if parent else {}), **sandbox.links}
        protected = {os.path.realpath(links[share.place]) for share in shares if share.place in links}
        if (protected or options.volumes) and os.geteuid():
            raise HostError("read-only volumes and container.volumes need an agent that runs as root")
        mounts: list[Mount] = [
            ([real], str(volume), os.ST_RDONLY * (real in protected))
            for volume in links.values()
            if (real := os.path.realpath(volume)) in protected or has_image
        ]
        shown_at = self._settings.images.sandbox_directory if has_image else sandbox.path
        requested = container_info.mounts_of(options, sandbox, parent.sandbox if parent else None, shown_at)
        for source, target, flags in requested:
            mounts.append((source, target, flags | os.ST_RDONLY * _is_within(source, protected)))
        return mounts

    def _runc_request(
        self, image: request.Image, plan: LaunchPlan, container: HostContainer, spec: ProcessSpec, layout: CgroupLayout
    ) -> request.RuncRequest:
        if os.geteuid() or not layout.roots:
            raise HostError("images need an agent that runs as root and has cgroups")
        if missing := [name for name in ("runc", "skopeo", "umoci") if not shutil.which(name)]:
            raise HostError(f"images need programs that this agent lacks; install {', '.join(missing)}")
        assert spec.container and isinstance(plan.notes, LaunchNotes)
        info, options = spec.info, spec.container
        runc_cgroup = layout.runc_cgroup(plan.key)
        if layout.mount:  # On v2 runc needs the whole path. On v1 it first joins the container's cgroup.
            runc_cgroup = f"{layout.directories[0].removeprefix(layout.mount)}/{container.cgroup}/{runc_cgroup}"
        return request.RuncRequest(
            settings=self._settings.images,
            image=image,
            shell=info.shell,
            value=info.value,
            arguments=info.arguments[:],
            names_user=info.HasField("user"),
            defaults=plan.environment,
            environment=self._overriding_variables(plan, spec),
            mounts=plan.mounts,
            rlimits={container_info.RLIMIT_NAMES[kind]: (soft, hard) for kind, soft, hard in plan.rlimits},
            devices=self._gpus.devices(plan.notes.gpus),
            hostname=options.hostname,
            shm_megabytes=options.linux_info.shm_size,
            labels=dict(it.value.partition("=")[::2] for it in options.docker.parameters),
            cgroup=runc_cgroup,
            join_files=[] if layout.mount else layout.join_files(container.cgroup),
            oom_score=(plan.parent_limits or plan.limits or {}).get("oom_score", 0),
        )

    def _overriding_variables(self, plan: LaunchPlan, spec: ProcessSpec) -> dict[str, str]:
        """The variables that win over those of an image."""
        named = {variable.name for variable in spec.info.environment.variables}
        named |= self._gpus.environment(()).keys()
        chosen = {name: value for name, value in plan.environment.items() if name in named or name.startswith("MESOS_")}
        return chosen | {"MESOS_SANDBOX": self._settings.images.sandbox_directory}

    def _with_provisioner(
        self,
        plan: LaunchPlan,
        container: HostContainer,
        spec: ProcessSpec,
        layout: CgroupLayout | None = None,
        runc: request.RuncRequest | None = None,
    ) -> LaunchPlan:
        if not (runc or plan.program):
            raise HostError("the command has no value, and there is no image with an entry point")
        if not (runc or spec.info.uris):
            return plan
        top = container.parent or container
        read_only = {share.place for share in container.allotment.volumes if share.read_only}
        disk = top.allotment.disk + sum(share.size for share in container.allotment.volumes if not share.read_only)
        wanted = request.ProvisionRequest(
            key=plan.key,
            sandbox=plan.sandbox,
            volumes=[str(volume) for place, volume in container.sandbox.links.items() if place not in read_only],
            user=plan.user,
            fetch=self._settings.fetch,
            uris=[request.Uri(it.value, it.executable, it.extract, it.cache, it.output_file) for it in spec.info.uris],
            engine=runc,
            join_files=layout.preparing.join_files("") if layout else [],
            mem=memory_bytes(container.allotment.mem or top.allotment.mem),
            disk=to_bytes(disk) if top.allotment.disk and self._settings.enforces_disk else 0,
        )
        scratch = self._scratch.make(plan.key, {request.REQUEST_FILE: msgspec.json.encode(wanted)})
        return plan._replace(
            program="" if runc else plan.program,
            prelude=[sys.executable, "-P", "-Xutf8", "-m", "offerd.runtime.provisioner", str(scratch)],
            prelude_environment={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            scratch=str(scratch),
            is_queued=True,
            tenant=(container.allotment.role, container.run.framework_id),
        )

    def _plan_runc_exec(self, plan: LaunchPlan, container: HostContainer, spec: ProcessSpec) -> LaunchPlan:
        """Run a process like the image's first. Its description goes in a file, since any user can read arguments."""
        key = container.run.container_id
        has_terminal = bool(spec.stdio and os.path.realpath(spec.stdio[0]).startswith("/dev/pts/"))
        with host_errors("read how the container was started"):
            process = msgspec.json.decode((self._scratch.root / key / "config.json").read_bytes())["process"]
        variables = dict(entry.partition("=")[::2] for entry in process["env"]) | self._overriding_variables(plan, spec)
        process |= {"args": [spec.program, *spec.argv[1:]], "terminal": has_terminal}
        process["env"] = [f"{name}={value}" for name, value in variables.items()]
        scratch = self._scratch.make(plan.key, {"process.json": msgspec.json.encode(process)})
        runc = shutil.which("runc") or "runc"
        state = f"{self._scratch.root / key}/{request.RUNC_STATE}"
        start = [runc, "--root", state, "--log", f"{scratch}/{ERROR_FILE}", "exec"]
        rest = [f"--process={scratch}/process.json", key]
        plan = plan._replace(
            user=None, no_new_privileges=False, environment={"PATH": os.environ.get("PATH", os.defpath)}
        )
        if has_terminal:
            return plan._replace(program=runc, argv=[*start, *rest])  # runc stays, to copy the terminal.
        detached = [*start, "--detach", f"--pid-file={scratch}/{PID_FILE}", *rest]
        return plan._replace(program="", prelude=detached, prelude_environment=plan.environment, scratch=str(scratch))


def _is_within(path: AnchoredPath, directories: Iterable[str]) -> bool:
    return any(map(Path(*path).is_relative_to, directories))
