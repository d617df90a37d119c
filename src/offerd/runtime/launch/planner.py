"""Turns the core's `ProcessSpec` into a `LaunchPlan` for the supervisor and, if needed, a `ProvisionRequest`."""

import os
import pwd
import resource
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from offerd.agent.allotments import Allotment
from offerd.agent.host import HostError, ProcessSpec
from offerd.model.slots.series import TURN_SECONDS
from offerd.model.tasks import WORKDIR_VARIABLE
from offerd.runtime.container import HostContainer, LaunchNotes
from offerd.runtime.isolation.gpus import Gpus
from offerd.runtime.isolation.limits import enforced_disk, limits_of, memory_bytes, to_bytes
from offerd.runtime.launch import secrets, uploads
from offerd.runtime.launch.options import (
    SET_USER_VARIABLE,
    UNROTATED_VARIABLE,
    ContainerOptions,
    isolates_all,
)
from offerd.runtime.launch.runc_plans import RuncPlanner
from offerd.runtime.launch.scratch import ScratchDirectories
from offerd.runtime.network import etc_files
from offerd.runtime.network.etc_files import NetworkView
from offerd.runtime.network.manager import Networks
from offerd.runtime.provisioner import mount_paths, request
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.cgroups.layout import CgroupLayout
from offerd.runtime.supervisor.protocol import VARIABLES_FILE, LaunchPlan, Mount


class LaunchPlanner:
    def __init__(
        self,
        settings: RuntimeSettings,
        gpus: Gpus,
        scratch: ScratchDirectories,
        networks: Networks,
        pids: Mapping[str, int],
    ) -> None:
        self._settings, self._gpus, self._scratch, self._networks = settings, gpus, scratch, networks
        self._runc = RuncPlanner(settings, gpus, scratch, networks, pids)
        self._isolates_all = isolates_all(settings)

    def plan(self, container: HostContainer, spec: ProcessSpec, layout: CgroupLayout) -> LaunchPlan:
        """Plan a container's own process. Raises `HostError`."""
        notes = LaunchNotes(self._take_gpus(container))
        notes.mounts = self._gpus.blocking_mounts(notes.gpus) + self._network_mounts(container)
        secret = secrets.request_for(self._settings.secrets, container, spec, self._scratch.root)
        notes.has_secret_variables = bool(secret and secret.variables)
        build = self._note_uploads(container, notes, spec) if uploads.wants_uploads(spec) else None
        if not (spec.container or container.parent or container.sandbox.links or self._isolates_all):
            return self._with_provisioner(
                self._own_plan(container, notes, spec), container, spec, layout, secret, build
            )
        options = ContainerOptions(self._settings, container, spec, self._scratch.root / container.run.container_id)
        options.note(notes)
        plan = self._own_plan(container, notes, spec, options.privileges.rlimits())
        runc = self._runc.request_for(options, plan, container, spec, layout) if notes.uses_runc else None
        return self._with_provisioner(plan, container, spec, layout, secret, build, runc, options.mounts.paths)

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
            return self._runc.plan_exec(plan, container, notes, spec)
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

    def _note_uploads(
        self, container: HostContainer, notes: LaunchNotes, spec: ProcessSpec
    ) -> request.EnvironmentRequest | None:
        """Returns the environment, if the launch needs a provisioner for it."""
        folder, _, environment = uploads.wanted_uploads(self._settings, container, spec)
        notes.has_upload, notes.environment = bool(folder), environment.directory if environment else ""
        return None if environment is None or environment.is_built_on_host() else environment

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
        rlimits |= {limit[0]: limit for limit in ulimits}
        network = NetworkView() if notes.has_image else self._networks.view(container.run)
        is_renamed = network.hostname not in ("", container.run.container_id, container.run.parent)
        program, argv, directory = spec.program, spec.argv, ""
        environment = {**spec.environment, **self._gpus.environment(notes.gpus)}
        if program and not notes.has_image:
            workdir = environment.get(WORKDIR_VARIABLE, "")
            if notes.confines_host:  # runc would enter the sandbox as root, and follow a link that a task has made.
                program, argv = _in_directory(str(Path(container.sandbox.path, workdir)), program, argv)
            elif directory := workdir:
                environment["PWD"] = str(Path(container.sandbox.path, workdir))  # Makefiles read it.
            if notes.has_upload or notes.environment:
                environment = request.with_prefixes(environment, uploads.prefixes_of(settings, container, notes))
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
            report_delay=spec.report_delay,
            turn=(spec.runs_after, TURN_SECONDS) if spec.runs_after else None,
            tenant=(container.allotment.role, container.run.framework_id),
            user=account,
            directory=directory,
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

    def _with_provisioner(
        self,
        plan: LaunchPlan,
        container: HostContainer,
        spec: ProcessSpec,
        layout: CgroupLayout | None = None,
        secret: request.SecretRequest | None = None,
        build: request.EnvironmentRequest | None = None,
        runc: request.RuncRequest | None = None,
        paths: list[request.MountPath] | None = None,
    ) -> LaunchPlan:
        if not ((runc and runc.image) or plan.program):
            raise HostError("the command has no value, and there is no image with an entry point")
        if not (runc or secret or build or spec.info.uris):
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
            has_upload=isinstance(plan.notes, LaunchNotes) and plan.notes.has_upload,
            environment=build and msgspec.structs.replace(build, variables=plan.environment),
        )
        scratch = self._scratch.make(plan.key, {request.REQUEST_FILE: msgspec.json.encode(wanted)})
        return plan._replace(
            program="" if runc else plan.program,
            prelude=[sys.executable, "-P", "-Xutf8", "-m", "offerd.runtime.provisioner", str(scratch)],
            prelude_environment={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            scratch=str(scratch),
            is_queued=True,
        )


def _in_directory(directory: str, program: str, argv: Sequence[str]) -> tuple[str, list[str]]:
    """A shell changes the directory, so that this happens with the rights of the task's user.

    bash passes on a variable whose name it cannot use, such as `server.port`, where dash drops it.
    """
    shell = shutil.which("bash", path=os.defpath) or "/bin/sh"
    return shell, ["sh", "-c", 'cd -- "$1" && shift && exec "$@"', "sh", directory, program, *argv[1:]]


def _login_variables(uid: int) -> dict[str, str]:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return {}
    return {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
