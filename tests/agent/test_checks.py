from signal import SIGKILL, SIGTERM

import pytest

from offerd.agent.probing import Endpoint
from offerd.wire.proto import mesos_pb2 as pb

TIMES = {"delay_seconds": 1, "interval_seconds": 1, "timeout_seconds": 5}
REFUSED = "Connection refused"
HTTP = {"type": "HTTP", "http": {"port": 80, "path": "/up"}, **TIMES}


def started(world, **fields):
    world.run(**fields)
    return world.statuses()


def answer(world, *results):
    """Give each of the next probes a result, and return the updates that follow."""
    for result in results:
        world.advance(1)
        world.machine.probes.pop()[1].callback(result)
        world.settle()
    return world.statuses()


def health(world, *results):
    return [status.healthy for status in answer(world, *results)]


def test_health_is_told_on_every_failure_and_on_recovery(world):
    started(world, health_check=HTTP | {"grace_period_seconds": 2.5})
    assert health(world, REFUSED, 500) == [], "in its grace period"
    assert health(world, 200, 302) == [True]
    assert health(world, 404, REFUSED, 204, 500, 500) == [False, False, True, False, False]
    assert world.signals() == []


def test_failures_in_a_row_kill_the_task(world):
    started(world, health_check=HTTP | {"grace_period_seconds": 100, "consecutive_failures": 2})
    assert health(world, 200, 500, 500) == [True, False, False], "a success ends the grace period"
    assert world.signals() == [SIGTERM]
    world.advance(2)
    world.end(status=SIGTERM)
    [last] = world.statuses()
    assert (last.state, last.HasField("healthy"), last.healthy, world.machine.probes) == (
        pb.TASK_KILLED,
        True,
        False,
        [],
    )


def test_restart_resumes_checks_and_repeats_no_result(world):
    started(world, health_check=HTTP)
    assert health(world, 200) == [True]
    world.start()
    world.accept_registration()
    assert health(world, 200, 500) == [False]


@pytest.mark.parametrize(
    ("fields", "endpoint"),
    [
        ({"http": {"port": 1, "scheme": "https", "protocol": "IPv6"}}, Endpoint("https", True, 1)),
        ({"type": "TCP", "tcp": {"port": 2}, "http": {"port": 1}}, Endpoint("tcp", False, 2)),
    ],
)
def test_what_is_probed(world, fields, endpoint):
    started(world, health_check=fields | TIMES)
    world.advance(1)
    assert world.machine.probes[0][0] == endpoint._replace(container_id=world.machine.launches[0][0].container_id)


def test_check_reports_changes_and_never_kills(world):
    statuses = started(world, check=HTTP)
    assert [status.check_status for status in statuses] == [pb.CheckStatusInfo(type="HTTP", http={})] * 2
    statuses = answer(world, REFUSED, 500, 500, 200, REFUSED)
    assert [status.check_status.http.status_code for status in statuses] == [500, 200, 0]
    assert {(it.state, it.reason) for it in statuses} == {
        (pb.TASK_RUNNING, pb.TaskStatus.REASON_TASK_CHECK_STATUS_UPDATED)
    }
    assert world.signals() == []


def test_command_check_has_the_tasks_environment_and_is_killed_when_late(world):
    command = {"value": "work", "environment": {"variables": [{"name": "PORT", "value": "80"}]}}
    started(world, command=command, check={"type": "COMMAND", "command": {"command": {"value": "probe"}}, **TIMES})
    world.advance(1)
    key, probe = world.machine.execs.pop()
    assert (probe.argv[-1], probe.environment["PORT"]) == ("probe", "80")
    world.end(key, status=4 << 8)
    assert [status.check_status.command.exit_code for status in world.statuses()] == [4]
    world.advance(6)
    key, _ = world.machine.execs.pop()
    assert world.machine.signals == [(key, SIGKILL)]
    world.end(key, status=SIGKILL)
    assert [status.check_status.command.HasField("exit_code") for status in world.statuses()] == [False]
    assert (world.agent.execs, len(world.machine.processes)) == ({}, 1)
