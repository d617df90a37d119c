"""Turns the core's `ProcessSpec` into a `LaunchPlan` for the supervisor and, if needed, a `ProvisionRequest`."""

import os
import pwd
import resource
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from offerd.agent.allotments import Allotment
from offerd.agent.host import HostError, ProcessSpec
from offerd.runtime.container import HostContainer, LaunchNotes
from offerd.runtime.filesystem.paths import host_errors
from offerd.runtime.isolation.gpus import Gpus
from offerd.runtime.isolation.limits import enforced_disk, limits_of, memory_bytes, to_bytes
from offerd.runtime.launch import container_info, docker_parameters, secrets
from offerd.runtime.launch.docker_parameters import DockerParameters
from offerd.runtime.launch.mounts import MountPlan
from offerd.runtime.launch.namespaces import Namespaces, namespaces_of
from offerd.runtime.launch.privileges import Privileges, confines_host
from offerd.runtime.launch.rlimits import RLIMIT_NAMES, rlimits_of
from offerd.runtime.launch.scratch import ScratchDirectories
from offerd.runtime.network import etc_files
from offerd.runtime.network.etc_files import NetworkView
from offerd.runtime.network.manager import Networks
from offerd.runtime.network.options import view_of
from offerd.runtime.provisioner import mount_paths, request
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.protocol import ERROR_FILE, PID_FILE, VARIABLES_FILE, LaunchPlan, Mount
from offerd.wire.proto import mesos_pb2 as pb

# Variables by which a task asks for what Mesos's messages have no field for.
UNROTATED_VARIABLE = "OFFERD_KEEP_LOGS"
WORKDIR_VARIABLE = "OFFERD_WORKDIR"
SET_USER_VARIABLE = "OFFERD_SET_USER"
INIT_PROGRAMS = ("tini-static", "docker-init", "catatonit")  # These are linked statically, so they run in any image.
_NO_OPTIONS = pb.ContainerInfo(type=pb.ContainerInfo.MESOS)


class _Options(NamedTuple):
    """What a launch's `ContainerInfo` and the agent's settings come to."""

    info: pb.ContainerInfo
    image: request.Image | None
    parameters: DockerParameters
    privileges: Privileges
    namespaces: Namespaces
    mounts: MountPlan


class LaunchPlanner:
    def __init__(
        self,
        settings: RuntimeSettings,
        gpus: Gpus,
        scratch: ScratchDirectories,
        networks: Networks,
        pids: Mapping[str, int],
    ) -> None:
        self._settings, self._gpus, self._scratch, self._pids = settings, gpus, scratch, pids
        self._networks = networks
        self._isolates_all = confines_host(settings, _NO_OPTIONS) or any(
            "namespaces/" in it for it in settings.isolators
        )

    def plan(self, container: HostContainer, spec: ProcessSpec, layout: CgroupLayout) -> LaunchPlan:
        """Plan a container's own process. Raises `HostError`."""
        notes = LaunchNotes(self._take_gpus(container))
        notes.mounts = self._gpus.blocking_mounts(notes.gpus) + self._network_mounts(container)
        secret = secrets.request_for(self._settings.secrets, container, spec, self._scratch.root)
        notes.has_secret_variables = bool(secret and secret.variables)
        if not (spec.container or container.parent or container.sandbox.links or self._isolates_all):
            return self._with_provisioner(self._own_plan(container, notes, spec), container, spec, layout, secret)
        options = self._read_options(container, spec)
        _note(notes, options, confines_host(self._settings, options.info))
        plan = self._own_plan(container, notes, spec, options.parameters.rlimits)
        runc = self._runc_request(options, plan, container, spec, layout) if notes.uses_runc else None
        return self._with_provisioner(plan, container, spec, layout, secret, runc, options.mounts.paths)

    def plan_inside(self, key: str, container: HostContainer, spec: ProcessSpec) -> LaunchPlan:
        """Plan one more process in a running container, such as a health check. Raises `HostError`."""
        notes = container.notes or LaunchNotes(mounts=self._network_mounts(container))
        plan = self._common_plan(key, container, notes, spec)._replace(
            parent=container.run.container_id,
            parent_limits=limits_of(container.allotment, self._settings, notes),
            mounts=() if notes.uses_runc else notes.mounts,
            stdio=spec.stdio or [os.devnull] * 3,
        )
        if notes.uses_runc:
            return self._plan_runc_exec(plan, container, notes, spec)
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

    def _read_options(self, container: HostContainer, spec: ProcessSpec) -> _Options:
        settings, info = self._settings, spec.container or _NO_OPTIONS
        container_info.check_supported(info, has_terminal=bool(spec.stdio))
        image, parameters = container_info.image_of(info), docker_parameters.read(info.docker)
        privileges = Privileges(settings, container, spec, info, parameters)
        namespaces = namespaces_of(settings, container, spec, info, parameters, privileges)
        scratch = self._scratch.root / container.run.container_id
        mounts = MountPlan(settings, container, info, parameters, scratch, has_image=bool(image))
        return _Options(info, image, parameters, privileges, namespaces, mounts)

    def _own_plan(
        self,
        container: HostContainer,
        notes: LaunchNotes,
        spec: ProcessSpec,
        ulimits: Sequence[tuple[int, int, int]] = (),
    ) -> LaunchPlan:
        parent, limits = container.parent, limits_of(container.allotment, self._settings, notes)
        parent_limits = limits_of(parent.allotment, self._settings, parent.notes) if parent else None
        if notes.has_image and parent_limits and "mem_cap" in parent_limits and not container.allotment.mem:
            limits["mem_cap"] = parent_limits["mem_cap"]  # A process in an image sees only its own cgroup.
        plan = self._common_plan(container.run.container_id, container, notes, spec, ulimits)
        return plan._replace(
            limits=limits, parent=container.run.parent, parent_limits=parent_limits, mounts=notes.mounts, notes=notes
        )

    def _common_plan(
        self,
        key: str,
        container: HostContainer,
        notes: LaunchNotes,
        spec: ProcessSpec,
        ulimits: Sequence[tuple[int, int, int]] = (),
    ) -> LaunchPlan:
        settings, account = self._settings, container.sandbox.account
        rotates = settings.log_bytes and UNROTATED_VARIABLE not in spec.environment
        rlimits = {resource.RLIMIT_NOFILE: (resource.RLIMIT_NOFILE, *settings.open_files)}
        if settings.user_pids:
            rlimits[resource.RLIMIT_NPROC] = resource.RLIMIT_NPROC, settings.user_pids, settings.user_pids
        if spec.container:
            rlimits |= {limit[0]: limit for limit in (*rlimits_of(spec.container), *ulimits)}
        network = NetworkView() if notes.has_image else self._networks.view(container.run)
        is_renamed = network.hostname not in ("", container.run.container_id, container.run.parent)
        program, argv = spec.program, spec.argv
        environment = {**spec.environment, **self._gpus.environment(notes.gpus)}
        if program and not notes.has_image:
            if directory := environment.get(WORKDIR_VARIABLE):
                program, argv = _in_directory(directory, program, argv)
            if notes.confines_host:  # runc would enter the sandbox as root, and follow a link that a task has made.
                program, argv = _in_directory(container.sandbox.path, program, argv)
            if SET_USER_VARIABLE in environment:
                environment = _login_variables(container.sandbox.owner[0]) | environment
        has_file = notes.has_secret_variables and not notes.uses_runc
        return LaunchPlan(
            key=key,
            program=program,
            argv=argv,
            environment=environment,
            sandbox=container.sandbox.anchored_path,
            survives=spec.survives,
            user=account,
            rlimits=list(rlimits.values()),
            # Otherwise any user could become root, by mounting a file of their own on /etc/passwd and running `su`.
            # A host name of their own choice could likewise gain them another machine's rules for `sudo`.
            no_new_privileges=((notes.has_volumes or is_renamed) and account is not None)
            or "linux/nnp" in settings.isolators,
            stdio=spec.stdio,
            rotation=(settings.log_bytes, settings.log_files) if rotates else None,
            variables_file=f"{self._scratch.root}/{container.run.container_id}/{VARIABLES_FILE}" if has_file else "",
            network=(network.namespace, network.hostname) if network.namespace and not notes.uses_runc else None,
        )

    def _network_mounts(self, container: HostContainer) -> list[Mount]:
        return etc_files.mounts_for_host_root(self._networks.view(container.run))

    def _take_gpus(self, container: HostContainer) -> list[str]:
        if container.parent and container.parent.notes:  # A custom executor shares its GPUs with what is nested in it.
            return container.parent.notes.gpus
        return self._gpus.take(container.run.container_id, int(container.allotment.gpus))

    def _runc_request(
        self, options: _Options, plan: LaunchPlan, container: HostContainer, spec: ProcessSpec, layout: CgroupLayout
    ) -> request.RuncRequest:
        info, image, parameters, privileges, namespaces, mounts = options
        subject = "images" if image else "the options in container.linux_info"
        if os.geteuid() or not layout.roots:
            raise HostError(f"{subject} need an agent that runs as root and has cgroups")
        if missing := [name for name in (["runc", "skopeo"] if image else ["runc"]) if not shutil.which(name)]:
            raise HostError(f"{subject} need programs that this agent lacks; install {', '.join(missing)}")
        assert isinstance(plan.notes, LaunchNotes)
        network = self._networks.view(container.run)
        if image:
            network = view_of(info, network)
        joined = dict.fromkeys([*namespaces.own, *["uts"] * bool(image or network.namespace)], "")
        if network.namespace:
            joined["network"] = network.namespace
        user, notice = privileges.image_user(has_host_paths=mounts.has_host_paths)
        confinement = privileges.confinement(user, has_image=bool(image), has_network="network" in joined)
        confinement.no_new_privileges |= "linux/nnp" in self._settings.isolators if image else plan.no_new_privileges
        parent = container.run.parent
        cgroup, join_files = layout.for_runc(container.cgroup)
        holder = layout.join_files(f"{parent}/namespaces")
        return request.RuncRequest(
            settings=self._settings.images,
            image=image,
            shell=spec.info.shell,
            value=spec.info.value,
            arguments=spec.info.arguments[:] if image else [plan.program, *plan.argv[1:]],
            defaults=plan.environment,
            environment=self._overriding_variables(plan, plan.notes, spec) | parameters.variables,
            mounts=plan.mounts,
            rlimits={RLIMIT_NAMES[kind]: (soft, hard) for kind, soft, hard in plan.rlimits},
            devices=self._gpus.devices(plan.notes.gpus),
            hostname=network.hostname,
            shm_megabytes=namespaces.shm_megabytes,
            labels=parameters.labels,
            cgroup=cgroup,
            join_files=join_files,
            oom_score=(plan.parent_limits or plan.limits or {}).get("oom_score", 0),
            confinement=confinement,
            namespaces=joined,
            network=network,
            parent=request.Parent(kinds, self._pids.get(parent, 0), holder)
            if (kinds := namespaces.of_parent)
            else None,
            entry_point=parameters.entry_point,
            working_directory=parameters.working_directory or spec.environment.get(WORKDIR_VARIABLE, ""),
            init=_init_program() if parameters.has_init else "",
            stop_signal=parameters.stop_signal,
            is_read_only=parameters.is_read_only,
            tmpfs=parameters.tmpfs,
            named_volumes=mounts.named,
            gpus=self._gpus.cdi_names(plan.notes.gpus),
            cdi_dirs=self._settings.cdi_dirs,
            sets_user_name=SET_USER_VARIABLE in spec.environment,
            notice=notice,
        )

    def _overriding_variables(self, plan: LaunchPlan, notes: LaunchNotes, spec: ProcessSpec) -> dict[str, str]:
        """The variables that win over those of an image, which knows best where its own libmesos is."""
        if not notes.has_image:
            return plan.environment
        named = {variable.name for variable in spec.info.environment.variables}
        named |= self._gpus.environment(()).keys()
        named |= {name for name in plan.environment if name.startswith("MESOS_") and "_NATIVE_" not in name}
        chosen = {name: value for name, value in plan.environment.items() if name in named}
        if notes.is_docker:
            chosen["MESOS_CONTAINER_NAME"] = f"mesos-{plan.key if plan.notes else plan.parent}"
        return chosen | {"MESOS_SANDBOX": self._settings.images.sandbox_directory}

    def _with_provisioner(
        self,
        plan: LaunchPlan,
        container: HostContainer,
        spec: ProcessSpec,
        layout: CgroupLayout | None = None,
        secret: request.SecretRequest | None = None,
        runc: request.RuncRequest | None = None,
        paths: list[request.MountPath] | None = None,
    ) -> LaunchPlan:
        if not ((runc and runc.image) or plan.program):
            raise HostError("the command has no value, and there is no image with an entry point")
        if not (runc or secret or spec.info.uris):
            try:
                mount_paths.make(paths or (), plan.user)
            except request.ProvisionError as error:
                raise HostError(str(error)) from None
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
            disk=to_bytes(disk) if enforced_disk(top.allotment, self._settings) and self._settings.enforces_disk else 0,
            mount_paths=paths or [],
            secrets=secret,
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

    def _plan_runc_exec(
        self, plan: LaunchPlan, container: HostContainer, notes: LaunchNotes, spec: ProcessSpec
    ) -> LaunchPlan:
        """Run a process like the container's first. That is described in a file, as any user can read arguments."""
        key = container.run.container_id
        has_terminal = bool(spec.stdio and os.path.realpath(spec.stdio[0]).startswith("/dev/pts/"))
        with host_errors("read how the container was started"):
            process = msgspec.json.decode((self._scratch.root / key / "config.json").read_bytes())["process"]
        variables = dict(entry.partition("=")[::2] for entry in process["env"])
        variables |= self._overriding_variables(plan, notes, spec)
        process |= {"args": [plan.program, *plan.argv[1:]], "terminal": has_terminal}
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


def _note(notes: LaunchNotes, options: _Options, is_confined: bool) -> None:
    """Fill in what the processes and the limits of the running container depend on."""
    notes.has_image, notes.is_docker = bool(options.image), options.info.type == pb.ContainerInfo.DOCKER
    notes.namespaces = options.namespaces.own + options.namespaces.of_parent
    notes.confines_host = not options.image and (is_confined or bool(notes.namespaces))
    notes.mounts = options.mounts.mounts if options.image else notes.mounts + options.mounts.mounts
    notes.has_volumes = options.mounts.has_volumes
    notes.memory_and_swap, notes.max_pids = options.parameters.memory_and_swap, options.parameters.max_pids


def _in_directory(directory: str, program: str, argv: Sequence[str]) -> tuple[str, list[str]]:
    """The shell changes the directory, so that this happens with the rights of the task's user."""
    return "/bin/sh", ["sh", "-c", 'cd -- "$1" && shift && exec "$@"', "sh", directory, program, *argv[1:]]


def _login_variables(uid: int) -> dict[str, str]:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return {}
    return {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}


def _init_program() -> str:
    if not (program := next(filter(None, map(shutil.which, INIT_PROGRAMS)), None)):
        raise HostError("the parameter init needs a program that this agent lacks; install tini")
    return os.path.realpath(program)
