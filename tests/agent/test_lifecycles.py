"""Every pair of phase and event in the lifecycles of the agent, an executor and a task, the absent pairs too."""

from itertools import product

import pytest

from offerd.agent.state.lifecycles import AgentEvent, AgentPhase, ExecutorEvent, ExecutorPhase, TaskEvent, TaskPhase
from offerd.model.errors import InvariantError
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb

from .world import executor_info

# A row for each phase and a column for each event. A dash is a pair that must be refused.
GRIDS = {
    (AgentPhase, AgentEvent): """
                      RECOVERED     MASTER_ACCEPTED  MASTER_LOST   STOP_ORDERED
        RECOVERING    DISCONNECTED  -                -             TERMINATING
        DISCONNECTED  -             REGISTERED       -             TERMINATING
        REGISTERED    -             REGISTERED       DISCONNECTED  TERMINATING
        TERMINATING   -             -                -             TERMINATING
    """,
    (ExecutorPhase, ExecutorEvent): """
                     SUBSCRIBED   AGENT_RESTARTED  STOP_ORDERED  EXITED
        REGISTERING  RUNNING      REGISTERING      TERMINATING   TERMINATED
        RUNNING      RUNNING      REGISTERING      TERMINATING   TERMINATED
        TERMINATING  TERMINATING  TERMINATING      TERMINATING   TERMINATED
        TERMINATED   -            -                -             -
    """,
    (TaskPhase, TaskEvent): """
                    QUEUED  DELIVERED  LIVE_UPDATE  TERMINAL_UPDATE  STREAM_CLOSED
        PENDING     QUEUED  LAUNCHED   -            TERMINATED       -
        QUEUED      -       LAUNCHED   -            TERMINATED       -
        LAUNCHED    -       -          LAUNCHED     TERMINATED       -
        TERMINATED  -       -          -            -                COMPLETED
        COMPLETED   -       -          -            -                -
    """,
}
# An executor may report any state but TASK_STAGING.
STATES = [name for name, state in pb.TaskState.items() if state != pb.TASK_STAGING]
LIVE_STATES = [name for name in STATES if pb.TaskState.Value(name) not in TERMINAL_TASK_STATES]


def expected(phase, event):
    header, *rows = (line.split() for line in GRIDS[type(phase), type(event)].strip().splitlines())
    return {name: cells for name, *cells in rows}[phase.name][header.index(event.name)]


@pytest.mark.parametrize(("phase", "event"), [pair for enums in GRIDS for pair in product(*enums)], ids=str)
def test_every_pair(world, phase, event):
    world.run()
    [task] = world.agent.tasks()
    record = {AgentPhase: world.agent, ExecutorPhase: task.executor, TaskPhase: task}[type(phase)]
    record.phase = phase
    if expected(phase, event) == "-":
        with pytest.raises(InvariantError, match=f"{phase.name}.*{event.name}"):
            record.transition(event)
        assert record.phase is phase
    else:
        record.transition(event)
        assert record.phase.name == expected(phase, event)


@pytest.mark.parametrize("first", STATES)
def test_a_live_task_may_move_to_any_state_and_an_ended_one_to_none(world, first):
    world.run("first", executor=executor_info())
    world.call("SUBSCRIBE")
    for second in STATES:
        world.run(second, executor=executor_info())
        world.report(first, second)
        world.report(second, second)
        sent = [pb.TaskState.Name(status.state) for status in world.statuses()]
        assert sent == ([first, second] if first in LIVE_STATES else [first])


def test_a_task_passes_through_its_phases_in_order(world):
    world.run(executor=executor_info())
    [task] = world.agent.tasks()
    phases = [task.phase]
    for step in (lambda: world.call("SUBSCRIBE"), lambda: world.report("TASK_FINISHED"), world.statuses):
        step()
        phases.append(task.phase)
    assert phases == [TaskPhase.QUEUED, TaskPhase.LAUNCHED, TaskPhase.TERMINATED, TaskPhase.COMPLETED]
