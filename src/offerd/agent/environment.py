"""The program, arguments and environment of an executor or a command task, as Mesos makes them."""

from offerd.agent.ports import Command
from offerd.agent.records import Container, Executor, Kind
from offerd.agent.state import Agent
from offerd.model.services import address_of
from offerd.wire.proto import mesos_pb2 as pb

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NANOSECONDS = 10**9
_UNITS = {
    "weeks": 604800 * NANOSECONDS,
    "days": 86400 * NANOSECONDS,
    "hrs": 3600 * NANOSECONDS,
    "mins": 60 * NANOSECONDS,
    "secs": NANOSECONDS,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}


def seconds(duration: pb.DurationInfo) -> float:
    return max(duration.nanoseconds, 0) / NANOSECONDS


def format_duration(duration: float) -> str:
    """`5secs`, `15mins`: the largest unit that gives a whole number."""
    nanoseconds = round(duration * NANOSECONDS)
    whole = (f"{nanoseconds // size}{unit}" for unit, size in _UNITS.items() if nanoseconds % size == 0)
    return next(whole) if nanoseconds else "0ns"


def variables_of(info: pb.CommandInfo) -> dict[str, str]:
    return {variable.name: _value(variable) for variable in info.environment.variables}


def _value(variable: pb.Environment.Variable) -> str:
    is_secret = variable.type == pb.Environment.Variable.SECRET
    return variable.secret.value.data.decode(errors="replace") if is_secret else variable.value


def command_for(agent: Agent, executor: Executor, info: pb.CommandInfo, container: pb.ContainerInfo | None) -> Command:
    """The container's own process."""
    survives = agent.config.recovery_timeout if executor.framework.checkpoint else 0
    if container is None and not executor.parent:
        container = agent.config.default_container
    return Command(*invocation(info), _environment(agent, executor), survives, info, container)


def guest_command(agent: Agent, owner: Executor | Container, info: pb.CommandInfo) -> Command:
    """A check or a session. It has the container's environment under its own, and no use without the agent."""
    inherited = owner.environment if isinstance(owner, Container) else _environment(agent, owner)
    return Command(*invocation(info), inherited | variables_of(info), 0, info)


def base_environment(agent: Agent) -> dict[str, str]:
    return {"PATH": DEFAULT_PATH, **agent.config.environment}


def invocation(info: pb.CommandInfo) -> tuple[str, list[str]]:
    return ("/bin/sh", ["sh", "-c", info.value]) if info.shell else (info.value, info.arguments[:] or [info.value])


def _environment(agent: Agent, executor: Executor) -> dict[str, str]:
    return base_environment(agent) | _mesos_variables(agent, executor) | executor.variables


def _mesos_variables(agent: Agent, executor: Executor) -> dict[str, str]:
    config, run, checkpoint = agent.config, executor.run, executor.framework.checkpoint
    sandbox = agent.host.sandbox_path(run)
    variables = {
        "LIBPROCESS_PORT": "0",
        "MESOS_AGENT_ENDPOINT": address_of(config.pid),
        "MESOS_CHECKPOINT": str(int(checkpoint)),
        "MESOS_DIRECTORY": sandbox,
        "MESOS_EXECUTOR_ID": run.executor_id,
        "MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD": format_duration(executor.shutdown_grace),
        "MESOS_FRAMEWORK_ID": run.framework_id,
        "MESOS_HTTP_COMMAND_EXECUTOR": "0",
        "MESOS_SANDBOX": sandbox,
        "MESOS_SLAVE_ID": run.agent_id,
        "MESOS_SLAVE_PID": config.pid,
    }
    if executor.kind is Kind.CUSTOM:
        variables |= agent.secrets_for(run)
    if executor.parent:
        variables["MESOS_CONTAINER_IP"] = agent.ip
    if checkpoint:
        variables["MESOS_RECOVERY_TIMEOUT"] = format_duration(config.recovery_timeout)
        variables["MESOS_SUBSCRIPTION_BACKOFF_MAX"] = format_duration(config.executor_reregistration_timeout)
    return variables
