"""Hands each report of the supervisor to the module whose process it describes."""

import signal

from offerd.agent.executors import api_containers, command_executor, custom_executor, default_executor
from offerd.agent.host import ProcessReport
from offerd.agent.state.agent import Agent


def on_process(agent: Agent, report: ProcessReport) -> None:
    if not report.running:
        agent.orphans.discard(report.key)
    if executor := agent.executors.get(report.key):
        executor.image_digest = report.image_digest or executor.image_digest
        handler = default_executor if executor.parent else command_executor if executor.is_command else custom_executor
        handler.on_process(agent, executor, report)
        return
    if container := agent.containers.get(report.key):
        api_containers.on_process(agent, container, report)
        return
    if report.key in agent.execs:
        (agent.execs[report.key] if report.running else agent.execs.pop(report.key))(report)
    elif report.running:  # The agent has no record of this process, since its framework does not checkpoint.
        agent.orphans.add(report.key)
        agent.signal(report.key, signal.SIGKILL)
    if not report.running:
        agent.when_durable(agent.host.forget, report.key)
