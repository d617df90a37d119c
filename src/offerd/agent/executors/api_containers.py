"""Containers that are launched through the agent's API, without the master: standalone ones, and nested ones.

A nested container ends with its parent, and outlasts a restart of the agent if its parent does. The exit status of
either kind is kept until the container is removed, or its parent ends.
"""

import contextlib
import signal
from collections.abc import Iterable

from offerd.agent import container_resources
from offerd.agent.allotments import allotment_of
from offerd.agent.executors.environment import base_environment, invocation, user_for, variables_of
from offerd.agent.host import HostError, ProcessReport, ProcessSpec, Run
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import ApiContainer, Executor
from offerd.model.resources.encoding import to_messages
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call

MAX_ENDED = 1000  # Ended containers that are kept: standalone ones, and those in each parent.
FOR_EVER = 1e12  # Seconds. The supervisor's messages have no infinity.


def run_for(name: str, parent: Executor | ApiContainer | None, key: str = "") -> Run:
    if parent is None:
        return Run("", "", name, key)
    return parent.run._replace(container_id=key, parent=parent.run.container_id, name=name)


def launch(agent: Agent, call: Call.LaunchContainer, parent: Executor | ApiContainer | None) -> ApiContainer:
    """Start a container, which replaces an ended one of the same name, and its sandbox. Raises `HostError`."""
    run = run_for(call.container_id.value, parent, agent.new_container_id())
    sandbox = agent.host.sandbox_path(run)
    container = ApiContainer(
        run=run,
        user=user_for(agent, call.command, parent),
        allotment=allotment_of(call.resources, call.limits),
        environment=base_environment(agent) | {"MESOS_SANDBOX": sandbox} | variables_of(call.command),
        is_stored=not isinstance(parent, Executor) or parent.framework.checkpoint,
        environment_bytes=call.command.environment.ByteSize(),
    )
    try:
        _open(agent, container)
        if call.HasField("container"):
            agent.host.join_networks(run, call.container, _mappable(call, parent))
    except HostError:
        agent.host.close_sandbox(run)
        raise
    if earlier := agent.containers_by_parent.get(container.parent_name, {}).get(container.name):
        _drop(agent, earlier)
    agent.add_container(container)
    checkpoints.save_container(agent, container)
    survives = agent.config.recovery_timeout * container.is_stored if isinstance(parent, Executor) else FOR_EVER
    options = call.container if call.HasField("container") else None
    command = ProcessSpec(*invocation(call.command), container.environment, survives, call.command, options)
    agent.launch(container, command)
    return container


def recover(agent: Agent) -> None:
    for container in agent.containers.values():
        with contextlib.suppress(HostError):
            _open(agent, container)


def on_process(agent: Agent, container: ApiContainer, report: ProcessReport) -> None:
    container.report = report
    if not report.running:
        del agent.containers[report.key]
        container.environment = {}
        checkpoints.save_container(agent, container)
        if not container.parent_name:
            kill_nested(agent, container.name)
        agent.host.close_sandbox(container.run)
        agent.when_durable(agent.host.forget, report.key)
        _trim(agent, container.parent_name)
    agent.hooks.on_container_changed(container)
    if not report.running:
        agent.on_arrived(container)


def kill_nested(agent: Agent, parent_name: str) -> None:
    """Kill and forget what is nested in this container or, with no name, the standalone containers."""
    for container in agent.containers_by_parent.pop(parent_name, {}).values():
        checkpoints.forget_container(agent, container)
        container.is_stored = False
        if not container.ended:
            agent.orphans.add(container.run.container_id)  # The process may hold its parent's volumes and ports.
            agent.signal(container.run.container_id, signal.SIGKILL)


def remove(agent: Agent, name: str, parent: Executor | ApiContainer | None) -> None:
    """Forget a container that has ended, and delete its sandbox. Raises `HostError`."""
    run = run_for(name, parent)
    agent.host.remove_sandbox(run)
    if container := agent.containers_by_parent.get(parent.name if parent else "", {}).get(name):
        _drop(agent, container)


def _mappable(call: Call.LaunchContainer, parent: Executor | ApiContainer | None) -> Iterable[pb.Resource]:
    """The master does not count a nested container's resources, so it may map only its executor's ports."""
    if isinstance(parent, Executor):
        return to_messages(container_resources.held_by(parent))
    return () if parent else call.resources


def _open(agent: Agent, container: ApiContainer) -> None:
    agent.host.open_sandbox(container.run, container.user)
    agent.host.allot(container.run, container.allotment)


def _drop(agent: Agent, container: ApiContainer) -> None:
    del agent.containers_by_parent[container.parent_name][container.name]
    checkpoints.forget_container(agent, container)


def _trim(agent: Agent, parent_name: str) -> None:
    members = agent.containers_by_parent.get(parent_name, {})
    if len(members) > MAX_ENDED:
        for container in [it for it in members.values() if it.ended][:-MAX_ENDED]:
            _drop(agent, container)
