"""The part of a launch that is for runc: a container's first process, or one more in a running container."""

import os
import shutil
from collections.abc import Mapping

import msgspec

from offerd.agent.host import HostError, ProcessSpec
from offerd.model.tasks import WORKDIR_VARIABLE
from offerd.runtime.container import HostContainer, LaunchNotes
from offerd.runtime.filesystem.paths import host_errors
from offerd.runtime.isolation.gpus import Gpus
from offerd.runtime.launch.options import SET_USER_VARIABLE, ContainerOptions
from offerd.runtime.launch.rlimits import RLIMIT_NAMES
from offerd.runtime.launch.scratch import ScratchDirectories
from offerd.runtime.launch.uploads import prefixes_of
from offerd.runtime.network.manager import Networks
from offerd.runtime.network.options import view_of
from offerd.runtime.provisioner import request
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.protocol import ERROR_FILE, PID_FILE, LaunchPlan

INIT_PROGRAMS = ("tini-static", "docker-init", "catatonit")  # These are linked statically, so they run in any image.


class RuncPlanner:
    """Its methods raise `HostError`."""

    def __init__(
        self,
        settings: RuntimeSettings,
        gpus: Gpus,
        scratch: ScratchDirectories,
        networks: Networks,
        pids: Mapping[str, int],
    ) -> None:
        self._settings, self._gpus, self._scratch, self._networks, self._pids = settings, gpus, scratch, networks, pids

    def request_for(
        self,
        options: ContainerOptions,
        plan: LaunchPlan,
        container: HostContainer,
        spec: ProcessSpec,
        layout: CgroupLayout,
    ) -> request.RuncRequest:
        image, parameters, namespaces = options.image, options.parameters, options.namespaces
        subject = "images" if image else "the options in container.linux_info"
        if os.geteuid() or not layout.roots:
            raise HostError(f"{subject} need an agent that runs as root and has cgroups")
        if missing := [name for name in (["runc", "skopeo"] if image else ["runc"]) if not shutil.which(name)]:
            raise HostError(f"{subject} need programs that this agent lacks; install {', '.join(missing)}")
        if container.parent and container.parent.notes and container.run.parent not in self._pids:
            raise HostError("the container that it was to run in is not running")  # Its cgroup is not known yet.
        assert isinstance(plan.notes, LaunchNotes)
        network = self._networks.view(container.run)
        if image:
            network = view_of(options.info, network)
        joined = dict.fromkeys([*namespaces.own, *["uts"] * bool(image or network.namespace)], "")
        if network.namespace:
            joined["network"] = network.namespace
        user, notice = options.privileges.image_user(spec.may_run_as_root, has_host_paths=options.mounts.has_host_paths)
        confinement = options.privileges.confinement(user, has_image=bool(image), has_network="network" in joined)
        confinement.seccomp = options.privileges.seccomp_profile(has_image=bool(image))
        confinement.no_new_privileges |= "linux/nnp" in self._settings.isolators if image else plan.no_new_privileges
        cgroup, join_files = layout.for_runc(container.cgroup)
        holder = layout.join_files(f"{container.run.parent}/namespaces")
        parent = request.Parent(namespaces.of_parent, self._pids.get(container.run.parent, 0), holder)
        return request.RuncRequest(
            settings=self._settings.images,
            image=image,
            shell=spec.info.shell,
            value=spec.info.value,
            arguments=spec.info.arguments[:] if image else [plan.program, *plan.argv[1:]],
            defaults=plan.environment,
            environment=self._overriding_variables(plan.key, plan, plan.notes, spec) | parameters.variables,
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
            parent=parent if parent.kinds else None,
            entry_point=parameters.entry_point,
            working_directory=parameters.working_directory or spec.environment.get(WORKDIR_VARIABLE, ""),
            init=_init_program() if parameters.has_init else "",
            stop_signal=parameters.stop_signal,
            is_read_only=parameters.is_read_only,
            tmpfs=parameters.tmpfs,
            named_volumes=options.mounts.named,
            gpus=self._gpus.cdi_names(plan.notes.gpus),
            cdi_dirs=self._settings.cdi_dirs,
            sets_user_name=SET_USER_VARIABLE in spec.environment,
            notice=notice,
            prefixes=prefixes_of(self._settings, container, plan.notes) if image else {},
        )

    def _overriding_variables(
        self, key: str, plan: LaunchPlan, notes: LaunchNotes, spec: ProcessSpec
    ) -> dict[str, str]:
        """The variables that win over those of an image, which knows best where its own libmesos is."""
        if not notes.has_image:
            return plan.environment
        named = {variable.name for variable in spec.info.environment.variables}
        named |= self._gpus.environment(()).keys()
        named |= {name for name in plan.environment if name.startswith("MESOS_") and "_NATIVE_" not in name}
        chosen = {name: value for name, value in plan.environment.items() if name in named}
        if notes.is_docker:
            chosen["MESOS_CONTAINER_NAME"] = f"mesos-{key}"
        return chosen | {"MESOS_SANDBOX": self._settings.images.sandbox_directory}

    def plan_exec(
        self, plan: LaunchPlan, container: HostContainer, notes: LaunchNotes, spec: ProcessSpec
    ) -> LaunchPlan:
        """Run a process like the container's first. That is described in a file, as any user can read arguments."""
        key = container.run.container_id
        has_terminal = bool(spec.stdio and os.path.realpath(spec.stdio[0]).startswith("/dev/pts/"))
        with host_errors("read how the container was started"):
            process = msgspec.json.decode((self._scratch.root / key / "config.json").read_bytes())["process"]
        variables = dict(entry.partition("=")[::2] for entry in process["env"])
        variables |= self._overriding_variables(key, plan, notes, spec)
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


def _init_program() -> str:
    if not (program := next(filter(None, map(shutil.which, INIT_PROGRAMS)), None)):
        raise HostError("the parameter init needs a program that this agent lacks; install tini")
    return os.path.realpath(program)
