"""The program, arguments, user and environment of an executor or a command task, as Mesos makes them."""

from functools import lru_cache

from offerd.agent.host import ProcessSpec, is_reference
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import ApiContainer, Executor, ExecutorKind
from offerd.model.parsers import format_duration
from offerd.model.services import address_of
from offerd.model.tasks import INTERFACE_VARIABLE
from offerd.wire.proto import mesos_pb2 as pb

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_duration = lru_cache(maxsize=64)(format_duration)


def variables_of(info: pb.CommandInfo) -> dict[str, str]:
    """The host adds those that are references to secrets."""
    return {it.name: _value(it) for it in info.environment.variables if not is_reference(it)}


def _value(variable: pb.Environment.Variable) -> str:
    is_secret = variable.type == pb.Environment.Variable.SECRET
    return variable.secret.value.data.decode(errors="replace") if is_secret else variable.value


def container_of(agent: Agent, executor: Executor, info: pb.TaskInfo | pb.ExecutorInfo) -> pb.ContainerInfo | None:
    if info.HasField("container"):
        return info.container
    return None if executor.parent else agent.config.default_container


def process_spec(
    agent: Agent,
    executor: Executor,
    info: pb.TaskInfo | pb.ExecutorInfo,
    *,
    may_run_as_root: bool,
    report_delay: float = 0,
) -> ProcessSpec:
    """The main process of an executor or a command task."""
    survives = agent.config.recovery_timeout if executor.framework.checkpoint else 0
    return ProcessSpec(
        *invocation(info.command),
        _environment(agent, executor),
        survives,
        info.command,
        container_of(agent, executor, info),
        parent_container=pb.ExecutorInfo.FromString(executor.parent.info).container if executor.parent else None,
        may_run_as_root=may_run_as_root,
        principal=executor.framework.principal,
        runs_after=executor.runs_after.name if executor.runs_after else "",
        report_delay=report_delay,
    )


def exec_spec(agent: Agent, owner: Executor | ApiContainer, info: pb.CommandInfo) -> ProcessSpec:
    """The process of a check or a session. It inherits the container's environment, and dies with the agent."""
    inherited = owner.environment if isinstance(owner, ApiContainer) else _environment(agent, owner)
    return ProcessSpec(*invocation(info), inherited | variables_of(info), 0, info)


def user_for(agent: Agent, info: pb.CommandInfo, parent: Executor | ApiContainer | None) -> str | None:
    """The user of a nested or standalone container. None stands for the agent's own user."""
    if agent.config.switch_user and info.HasField("user"):
        return info.user
    return parent.user if parent else None


def base_environment(agent: Agent) -> dict[str, str]:
    return {"PATH": DEFAULT_PATH, **agent.config.environment}


def invocation(info: pb.CommandInfo) -> tuple[str, list[str]]:
    return ("/bin/sh", ["sh", "-c", info.value]) if info.shell else (info.value, info.arguments[:] or [info.value])


def _environment(agent: Agent, executor: Executor) -> dict[str, str]:
    variables = base_environment(agent) | _mesos_variables(agent, executor) | executor.variables
    if (name := variables.get(INTERFACE_VARIABLE, "")).isidentifier() and agent.config.interface:
        variables.setdefault(name, agent.config.interface)
    return variables


def _mesos_variables(agent: Agent, executor: Executor) -> dict[str, str]:
    config, run, checkpoint = agent.config, executor.run, executor.framework.checkpoint
    sandbox = agent.host.sandbox_path(run)
    variables = {
        "LIBPROCESS_PORT": "0",
        "MESOS_AGENT_ENDPOINT": address_of(config.pid),
        "MESOS_CHECKPOINT": str(int(checkpoint)),
        "MESOS_DIRECTORY": sandbox,
        "MESOS_EXECUTOR_ID": run.executor_id,
        "MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD": _duration(executor.shutdown_grace),
        "MESOS_FRAMEWORK_ID": run.framework_id,
        "MESOS_HTTP_COMMAND_EXECUTOR": "0",
        "MESOS_SANDBOX": sandbox,
        "MESOS_SLAVE_ID": run.agent_id,
        "MESOS_SLAVE_PID": config.pid,
    }
    if executor.kind is ExecutorKind.CUSTOM:
        variables |= agent.hooks.secrets_for(run)
    if executor.parent:
        variables["MESOS_CONTAINER_IP"] = agent.ip
    if checkpoint:
        variables["MESOS_RECOVERY_TIMEOUT"] = _duration(config.recovery_timeout)
        variables["MESOS_SUBSCRIPTION_BACKOFF_MAX"] = _duration(config.executor_reregistration_timeout)
    return variables
