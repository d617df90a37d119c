from collections import Counter, defaultdict
from signal import SIGKILL, SIGTERM

import pytest

from offerd.model.errors import ConflictError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .world import AGENT_ID, RESOURCES, World, duration, executor_info, framework_info


def test_true_exit_status_follows_what_was_not_acknowledged(world):
    world.run()
    [starting] = world.updates()
    world.acknowledge(starting)
    [running] = world.updates()
    world.end(status=7 << 8, heard=False)
    world.start()
    assert world.accept_registration().slave.id.value == AGENT_ID
    again, last = world.statuses()
    assert (again.uuid, last.message) == (running.uuid, "Command exited with status 7")


def test_what_was_not_checkpointed_is_killed(world):
    world.run(framework=framework_info(checkpoint=False))
    world.start()
    assert (world.signals(), list(world.accept_registration().tasks)) == ([SIGKILL], [])


def test_task_that_the_supervisor_does_not_know_is_gone_and_not_run_again(world):
    world.run(framework=framework_info("PARTITION_AWARE"))
    world.statuses()
    world.machine.processes.clear()
    world.start()
    world.accept_registration()
    assert (world.states(), len(world.machine.launches)) == (["GONE"], 1)


def test_kill_keeps_its_deadline(world):
    world.run(kill_policy={"grace_period": duration(10)})
    world.kill()
    world.advance(8)
    world.start()
    world.advance(2)
    assert world.signals() == [SIGTERM, SIGTERM, SIGKILL]
    world.end(status=SIGKILL)
    world.accept_registration()
    assert world.states()[-1] == "KILLED"


def test_executor_returns_with_an_update_and_without_a_task(world):
    world.run(executor=executor_info())
    world.call("SUBSCRIBE")
    running = world.report("TASK_RUNNING")
    world.run("unheard", executor=executor_info())
    world.statuses()
    world.start()
    assert world.mail == [], "the agent registers once its executors are back"
    finished = running | {"state": "TASK_FINISHED", "uuid": bytes(range(16))}
    stream = world.call("SUBSCRIBE", unacknowledged_updates=[{"status": running}, {"status": finished}])
    assert stream.take() == ["SUBSCRIBED", "ACKNOWLEDGED", "ACKNOWLEDGED"]
    world.accept_registration()
    assert [(it.task_id.value, it.state) for it in world.statuses()] == [
        ("t", pb.TASK_FINISHED),
        ("unheard", pb.TASK_LOST),
    ]


def test_executor_that_stays_away_is_killed(world):
    world.run(executor=executor_info())
    world.start()
    world.advance(2)
    assert world.signals() == [SIGKILL]
    world.end("e", status=SIGKILL)
    world.accept_registration()
    assert [status.reason for status in world.statuses()] == [pb.TaskStatus.REASON_EXECUTOR_REREGISTRATION_TIMEOUT]


def test_additions_keep_the_id_and_tasks(world):
    world.run()
    world.start("cpus:8;mem:4096;disk:4096;ports:[30000-32000];gpus:1", attributes="rack:r1")
    request = world.accept_registration()
    assert (request.slave.id.value, len(request.tasks), len(request.slave.attributes)) == (AGENT_ID, 1, 1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"resources": RESOURCES.replace("31099", "31050")}, r"--resources.*lacks 'ports:\[31051-31099\]'"),
        ({"attributes": "rack:r2"}, "--attributes.*'rack'"),
        ({"hostname": "other"}, "--hostname"),
        ({"resources": f"{RESOURCES};gpus:1", "additive": False}, "adds 'gpus:1'"),
    ],
)
def test_other_changes_are_refused_with_a_way_out_that_works(change, named):
    world = World()
    world.start(attributes="rack:r1")
    world.accept_registration()
    world.run()
    change = {"attributes": "rack:r1"} | change
    with pytest.raises(ConflictError, match=f"{named}.*--recover=cleanup"):
        world.start(**change)
    world.start(cleanup=True, **change)
    world.end(status=SIGTERM)
    assert (world.stopped, world.stored()) == (True, set())
    world.start(**change)
    assert isinstance(world.accept_registration(), internal.RegisterSlaveMessage)


@pytest.mark.parametrize(("memory", "keeps_id"), [(4096, True), (4000, False)])
def test_reboot_loses_the_tasks_and_a_smaller_machine_joins_anew(world, memory, keeps_id):
    world.run()
    world.statuses()
    world.machine.processes.clear()
    world.start(RESOURCES.replace("mem:4096", f"mem:{memory}"), boot_id="later")
    assert world.accept_registration().slave.HasField("id") == keeps_id
    assert (world.states(), world.stored(), len(world.machine.launches)) == (["LOST"] * keeps_id, set(), 1)


class Chaos:
    """Orders, commits, exits, acknowledgements and crashes in a random order."""

    def __init__(self, seed):
        self.world = world = World(seed)
        world.start()
        world.accept_registration()
        world.commits_at_once = False
        self.names, self.exits, self.heard, self.unanswered = [], {}, defaultdict(dict), []

    def step(self):
        world = self.world
        steps = [self.order, self.exit, self.listen, self.answer, world.store.commit, world.report_processes]
        world.random.choices([*steps, self.crash], [3, 3, 5, 5, 5, 5, 1])[0]()

    def order(self):
        if self.world.agent.registered:
            self.names.append(f"t{len(self.names)}")
            self.world.run(self.names[-1])

    def exit(self):
        for run, _ in self.world.machine.launches:
            if run.executor_id not in self.exits:
                self.exits[run.executor_id] = code = self.world.random.randrange(3)
                return self.world.end(run.executor_id, code << 8, heard=False)
        return None

    def listen(self):
        if any(isinstance(message, internal.ReregisterSlaveMessage) for _, message in self.world.mail):
            self.world.accept_registration()
        for update in self.world.updates():
            seen = self.heard[update.status.task_id.value]
            assert update.uuid not in list(seen)[:-1], "an update came again after a later one"
            seen[update.uuid] = update.status
            self.unanswered.append(update)

    def answer(self):
        if self.unanswered:
            self.world.acknowledge(self.unanswered.pop(0))

    def crash(self):
        if self.world.random.random() < 0.5:
            self.world.store.write()  # The commit went through, and the agent never learnt of it.
        self.world.start()

    def heal(self):
        self.world.commits_at_once = True
        for _ in range(len(self.names) + 5):
            for step in (self.exit, self.world.settle, self.listen):
                step()
            while self.unanswered:
                self.answer()


@pytest.mark.parametrize("seed", range(40))
def test_crashes_never_repeat_a_task_or_misreport_its_end(seed):
    chaos = Chaos(seed)
    for _ in range(300):
        chaos.step()
    chaos.heal()
    launches = Counter(run.executor_id for run, _ in chaos.world.machine.launches)
    assert set(launches.values()) == {1}
    for name, statuses in chaos.heard.items():
        states = [status.state for status in statuses.values()]
        if name in launches:
            assert states[:-1] == [pb.TASK_STARTING, pb.TASK_RUNNING]
            assert list(statuses.values())[-1].message == f"Command exited with status {chaos.exits[name]}"
        else:
            assert states == [pb.TASK_STARTING, pb.TASK_LOST]
    assert chaos.heard.keys() >= launches.keys()
    assert (chaos.world.stored(), chaos.world.machine.processes) == (set(), {})
