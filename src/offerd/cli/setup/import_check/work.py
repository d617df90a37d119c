"""Judges frameworks, agents, executors and tasks, by what a master and its agents report of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from offerd.agent.host import HostError
from offerd.agent.protocol.unsupported import unsupported_in_executor, unsupported_in_task
from offerd.cli.setup.import_check.findings import Finding, Verdict
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.agent.runtime_flags import RuntimeFlags
from offerd.daemons.agent.runtime_setup import runtime_settings
from offerd.master.settings import MasterSettings
from offerd.master.validation.commands import check_container, check_environment
from offerd.master.validation.frameworks import check_framework
from offerd.model import MESOS_VERSION
from offerd.model.errors import OfferdError
from offerd.model.resources.decoding import from_messages
from offerd.runtime.launch import docker_parameters
from offerd.runtime.launch.container_info import check_supported
from offerd.runtime.launch.privileges import check_permission
from offerd.runtime.network.configs import BUILT_IN_NAMES
from offerd.runtime.network.options import check_ports, networks_of
from offerd.runtime.provisioner.fetcher.sources import is_built_in, shown
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Response

Remark = tuple[Verdict, str]
ExecutorKey = tuple[str, str, str]  # The IDs of the agent, the framework and the executor.

_PROVIDERS = "there is no CSI, and there are no resource providers"
_DEFAULTS = RuntimeFlags(work_dir=Path("/"))


def of_cluster(
    state: Response.GetState, executors: Mapping[ExecutorKey, pb.ExecutorInfo], agents: Mapping[str, AgentFlags]
) -> Iterator[Finding]:
    """`executors` are those of the agents, which unlike the master know a command task's URIs and variables."""
    frameworks = {it.framework_info.id.value: it.framework_info for it in state.get_frameworks.frameworks}
    for framework in frameworks.values():
        yield from _findings("framework", framework.name, framework.id.value, _of_framework(framework))
    for agent in state.get_agents.agents:
        yield from _findings("agent", agent.agent_info.hostname, agent.agent_info.id.value, _of_agent(agent))
    known = {
        (it.agent_id.value, it.executor_info.framework_id.value, it.executor_info.executor_id.value): it.executor_info
        for it in state.get_executors.executors
    }
    known |= executors
    for task in (*state.get_tasks.pending_tasks, *state.get_tasks.tasks):
        framework = frameworks.get(task.framework_id.value, pb.FrameworkInfo(name=task.framework_id.value))
        key = task.agent_id.value, task.framework_id.value, task.executor_id.value or task.task_id.value
        remarks = _of_task(task, known.get(key, pb.ExecutorInfo()), framework, agents.get(task.agent_id.value))
        yield from _findings("task", task.task_id.value, framework.name, remarks)


def _findings(kind: str, name: str, place: str, remarks: Iterable[Remark]) -> Iterator[Finding]:
    return (Finding(verdict, kind, name, place, reason) for verdict, reason in dict.fromkeys(remarks))


def _refusals(*checks: Callable[[], object]) -> Iterator[Remark]:
    for check in checks:
        try:
            check()
        except (OfferdError, HostError) as error:
            yield Verdict.REFUSED, str(error)


def _of_framework(info: pb.FrameworkInfo) -> Iterator[Remark]:
    yield from _refusals(partial(check_framework, info, MasterSettings()))
    if not info.failover_timeout:
        yield Verdict.DIFFERS, "it has no failover_timeout, so its tasks are killed unless it returns within 2 minutes"


def _of_agent(agent: Response.GetAgents.Agent) -> Iterator[Remark]:
    yield from _refusals(partial(from_messages, agent.total_resources))
    for it in agent.resource_providers:
        yield Verdict.REFUSED, f"it has the resource provider {it.resource_provider_info.name}, and {_PROVIDERS}"
    if agent.version.split(".")[:2] != MESOS_VERSION.split(".")[:2]:
        yield Verdict.DIFFERS, f"it runs Mesos {agent.version}; upgrade it to {MESOS_VERSION} first"


def _of_task(
    task: pb.Task, executor: pb.ExecutorInfo, framework: pb.FrameworkInfo, agent: AgentFlags | None
) -> Iterator[Remark]:
    """A task is as good as its executor. The container and checks of a custom executor's task are not the agent's."""
    is_command, command = not task.executor_id.value, executor.command
    containers, lacking = [] if is_command else [executor.container], list(unsupported_in_executor(executor))
    if is_command or executor.type == pb.ExecutorInfo.DEFAULT:
        containers.append(task.container)
        if task.HasField("health_check"):
            lacking += unsupported_in_task(pb.TaskInfo(health_check=task.health_check, command=command))
    yield from ((Verdict.REFUSED, f"offerd does not support {it}") for it in lacking)
    yield from _refusals(partial(from_messages, task.resources), partial(check_environment, command.environment))
    if any(it.HasField("provider_id") for it in task.resources):
        yield Verdict.REFUSED, f"it uses a resource provider's disk, and {_PROVIDERS}"
    for container in (it for it in containers if it.HasField("type")):
        # An executor may also map the ports of its other tasks, so only a command task's are checked.
        checks: list[Callable[..., object]] = [check_container, partial(check_supported, has_terminal=False)]
        checks += [lambda it: check_ports(networks_of(it) or (), task.resources)] * is_command
        if refusal := next(_refusals(*(partial(check, container) for check in checks)), None):
            yield refusal
        else:
            yield from _of_container(container, task.user or command.user or framework.user, agent)
    for uri in command.uris:
        if not is_built_in(uri.value):
            yield Verdict.DIFFERS, f"{shown(uri.value)} needs fsspec and its plug-in, in the agent's Python"


def _of_container(container: pb.ContainerInfo, user: str, agent: AgentFlags | None) -> Iterator[Remark]:
    """Judge a container that is valid, by the flags of its agent."""
    for name in (it.info.name for it in networks_of(container) or () if it.info.name not in BUILT_IN_NAMES):
        if agent and not agent.network_cni_config_dir:
            yield Verdict.REFUSED, f"the network {name} needs a file in --network_cni_config_dir"
        elif container.type == pb.ContainerInfo.DOCKER:
            yield Verdict.DIFFERS, f"the network {name} must be one of CNI, since Docker's own are not used"
    parameters = docker_parameters.read(container.docker)
    volumes = *container.volumes, *parameters.volumes
    if user != "root":
        # The agent's folders are not on this machine. Of an agent that was not read, the defaults are assumed.
        flags = replace(agent or _DEFAULTS, network_cni_config_dir=None, default_container_dns=None)
        yield from _refusals(partial(check_permission, runtime_settings(flags, 0), container))
        has_host_path = any((it.host_path or it.source.host_path.path).startswith("/") for it in volumes)
        if container.type == pb.ContainerInfo.DOCKER and has_host_path and not flags.allow_privileged:
            yield Verdict.DIFFERS, f"it mounts a path of the host, so it runs as {user} and not as its image's user"
    for volume in volumes:
        if name := volume.source.docker_volume.name:
            yield Verdict.DIFFERS, f"the volume {name} starts empty, since Docker's volumes are not read"
    if any(it.key == "log-driver" for it in container.docker.parameters):
        yield Verdict.DIFFERS, "its log-driver has no effect: output goes only to the sandbox"
