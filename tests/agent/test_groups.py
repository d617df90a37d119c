"""Task groups under the default executor."""

from signal import SIGKILL, SIGTERM

from offerd.model.resources.encoding import to_messages
from offerd.model.resources.text_forms import parse_resources
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

OWN = to_messages(parse_resources("cpus:0.5"), "web")
DEFAULT = pb.ExecutorInfo(executor_id={"value": "pod"}, type="DEFAULT", resources=OWN)


def ends(world):
    return {status.task_id.value: pb.TaskState.Name(status.state) for status in world.statuses()}


def parent_cpus(world):
    return world.machine.allotments[world.machine.launches[0][0].parent].cpus


def test_tasks_are_nested_and_the_executor_ends_with_the_last(world):
    world.run_group("a", "b", executor=DEFAULT)
    containers = {status.task_id.value: status.container_status.container_id for status in world.statuses()}
    assert containers["a"].parent == containers["b"].parent
    assert (containers["a"].value, len(world.machine.launches), parent_cpus(world)) == (world.key("a"), 2, 2.5)
    assert world.machine.allotments[world.key("a")].cpus == 0, "it shares its executor's"
    world.end("a")
    assert (ends(world), world.signals(), parent_cpus(world)) == ({"a": "TASK_FINISHED"}, [], 1.5)
    world.end("b")
    assert ends(world) == {"b": "TASK_FINISHED"}
    assert [(it.executor_id.value, it.status) for it in world.take(internal.ExitedExecutorMessage)] == [("pod", 0)]
    assert (world.stored(), world.machine.sandboxes, world.agent.executors) == (set(), {}, {})


def test_failure_kills_its_own_group_only_even_across_a_restart(world):
    world.run_group("a", "b", executor=DEFAULT)
    world.run_group("c", executor=DEFAULT)
    world.statuses()
    world.end("a", status=256, heard=False)
    world.start()
    assert [it.executor_id.value for it in world.accept_registration().executor_infos] == ["pod"]
    assert world.machine.signals == [(world.key("b"), SIGTERM)]
    world.end("b", status=SIGTERM)
    assert ends(world) == {"a": "TASK_FAILED", "b": "TASK_KILLED"}
    assert world.take(internal.ExitedExecutorMessage) == []


def test_kill_of_one_task_takes_its_group(world):
    world.run_group("a", "b", executor=DEFAULT)
    world.kill("a")
    world.end("a", status=0)
    assert world.machine.signals == [(world.key("a"), SIGTERM), (world.key("b"), SIGTERM)]


def test_shutdown_kills_every_group(world):
    world.run_group("a", executor=DEFAULT)
    world.run_group("b", executor=DEFAULT)
    world.tell(internal.ShutdownExecutorMessage(framework_id={"value": "F"}, executor_id={"value": "pod"}))
    world.advance(3)
    assert world.signals() == [SIGTERM, SIGTERM, SIGKILL, SIGKILL]
    world.run_group("late", executor=DEFAULT)
    assert ends(world)["late"] == "TASK_LOST"


def test_group_starts_whole_or_not_at_all(world):
    world.run_group("a", executor=DEFAULT)
    world.statuses()
    world.run_group("b", "c", executor=DEFAULT, command={"value": "x", "user": "nobody-at-all"})
    assert ends(world) == {"b": "TASK_FAILED", "c": "TASK_FAILED"}
    assert (len(world.machine.launches), len(world.agent.executors), parent_cpus(world)) == (1, 2, 1.5)


def test_first_group_that_cannot_start_takes_its_executor_with_it(world):
    world.run_group("a", "b", executor=DEFAULT, command={"value": "x", "user": "nobody-at-all"})
    assert ends(world) == {"a": "TASK_FAILED", "b": "TASK_FAILED"}
    assert (len(world.take(internal.ExitedExecutorMessage)), world.stored(), world.agent.executors) == (1, set(), {})
