"""The agent's state as the v1 operator API gives it."""

from collections.abc import Iterable, Iterator

from offerd.agent.state.lifecycles import TaskPhase
from offerd.agent.state.records import Executor
from offerd.agent.views.restricted import AgentView, FrameworkView
from offerd.model.access.redaction import shown_executor
from offerd.model.parsers import NANOSECONDS
from offerd.wire.documents import MessageParts
from offerd.wire.framing import field
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Response


def all_frameworks(agent: AgentView) -> Iterator[FrameworkView]:
    yield from agent.frameworks()
    yield from agent.completed_frameworks()


def get_frameworks(agent: AgentView) -> MessageParts:
    return MessageParts(
        frameworks=_entries(agent, agent.frameworks()),
        completed_frameworks=_entries(agent, agent.completed_frameworks()),
    )


def get_executors(agent: AgentView) -> MessageParts:
    return MessageParts(
        executors=_entries(agent, (it for framework in agent.frameworks() for it in framework.executors)),
        completed_executors=_entries(
            agent, (it for framework in all_frameworks(agent) for it in framework.completed_executors)
        ),
    )


def _entries(agent: AgentView, records: Iterable[FrameworkView | Executor]) -> list[bytes]:
    """Encode the entries of GetFrameworks or GetExecutors. Both have their info as field 1."""
    infos = (shown_executor(it.info, agent.shows_commands) if isinstance(it, Executor) else it.info for it in records)
    return [field(1, info) for info in infos]


def get_tasks(agent: AgentView) -> MessageParts:
    live: dict[str, list[bytes]] = {phase.value: [] for phase in TaskPhase if phase is not TaskPhase.COMPLETED}
    for task in (task for framework in agent.frameworks() for task in framework.tasks):
        if task.body:
            live[task.phase.value].append(task.encoded())
    # Completed tasks do not change, so they can be encoded as the answer is sent.
    completed = [task for framework in all_frameworks(agent) for task in framework.completed_tasks]
    return MessageParts(**live, completed_tasks=(task.encoded() for task in completed))


def get_state(agent: AgentView) -> MessageParts:
    return MessageParts(
        get_tasks=get_tasks(agent), get_executors=get_executors(agent), get_frameworks=get_frameworks(agent)
    )


def get_agent(agent: AgentView) -> Response.GetAgent:
    started = pb.TimeInfo(nanoseconds=int(agent.drain_started_at * NANOSECONDS)) if agent.drain is not None else None
    return Response.GetAgent(agent_info=agent.info, drain_config=agent.drain, estimated_drain_start_time=started)


def sandbox_paths(agent: AgentView) -> dict[str, str]:
    """The real path of each listed executor's sandbox, by each path that names it."""
    paths = {}
    for framework in all_frameworks(agent):
        for executor in (*framework.completed_executors, *framework.executors):
            real = agent.sandbox_path(executor.run)
            virtual = f"/frameworks/{framework.id}/executors/{executor.run.executor_id}/runs/latest"
            paths[real] = paths[f"{real.rpartition('/')[0]}/latest"] = paths[virtual] = real
    return paths
