"""The agent's races, as the transcripts in `transcripts/`. Each public method of `Peers` is a command in them.

The output shows what the master, the machine and custom executors are sent, in order. A transcript begins with a
registered agent. Frameworks checkpoint and are partition-aware, and the master acknowledges every update at once.
"""

import signal
from pathlib import Path

from harness import messages as m
from offerd.agent.protocol import shutdown
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Event
from transcripts import check_transcript, each_transcript

from .test_operations import DB, apply
from .test_pending_launches import parsed
from .world import Machine, Stream, World, duration, executor_info, framework_info


@each_transcript(Path(__file__).parent / "transcripts")
def test_transcript(transcript):
    check_transcript(transcript, Peers())


class Peers:
    def __init__(self):
        self._lines = []
        self._world = world = RecordingWorld(self._lines)
        self._frameworks = {}  # By task.
        world.start()
        world.accept_registration()
        apply(world, m.reserve(m.disk(100, DB)))
        self.observe()

    def observe(self):
        world = self._world
        world.statuses()
        for update in world.take(internal.UpdateOperationStatusMessage):
            uuids = {"status_uuid": update.status.uuid, "operation_uuid": update.operation_uuid}
            world.tell(internal.AcknowledgeOperationStatusMessage(**uuids))
        lines, self._lines[:] = self._lines[:], []
        return lines

    # The master.

    def launch(self, task, framework="F", executor=None, volume=None, port=None, grace=None):
        fields = {"executor": executor_info(executor_id={"value": executor})} if executor else {}
        if volume or port:
            fields["resources"] = parsed(m.volume(volume, 8, DB) if volume else m.ports((int(port), int(port))))
        if grace:
            fields["kill_policy"] = {"grace_period": duration(float(grace))}
        self._frameworks[task] = framework
        self._world.run(task, framework_info("PARTITION_AWARE", id=framework), **fields)

    def kill(self, task):
        names = {"framework_id": {"value": self._frameworks[task]}, "task_id": {"value": task}}
        self._world.tell(internal.KillTaskMessage(**names))

    def teardown(self, framework):
        self._world.tear_down(framework)

    def create_volume(self, name):
        apply(self._world, m.create(m.volume(name, 8, DB)))

    def destroy_volume(self, name):
        apply(self._world, m.destroy(m.volume(name, 8, DB)))

    def disconnect(self):
        self._world.break_link()

    def accept(self, *tasks):
        """Answer the agent's registration, and ask about these tasks of framework F, which it did not list."""
        statuses = [{"task_id": {"value": task}, "state": "TASK_STAGING"} for task in tasks]
        asked = {"framework_id": {"value": "F"}, "framework": framework_info("PARTITION_AWARE"), "statuses": statuses}
        self._world.accept_registration(*[asked] * bool(tasks))

    # The machine.

    def advance(self, seconds):
        self._world.advance(float(seconds))

    def exit(self, name, status="0"):
        """The process of a command task or an executor ends, with an exit code or by a signal."""
        self._world.end(name, signal.Signals[status] if status.startswith("SIG") else int(status) << 8)
        self._world.report_processes()  # Even while the disk is stalled.

    def stall_disk(self):
        self._world.commits_at_once = False

    def resume_disk(self):
        self._world.commits_at_once = True
        self._world.settle()

    def write_unnoticed(self):
        """The stalled commit reaches the disk, and the agent has yet to hear of that."""
        self._world.store.write()

    def restart(self):
        """The agent crashes, and another starts in its work directory."""
        self._world.commits_at_once = True
        self._world.start()

    def sigterm(self):
        shutdown.stop(self._world.agent)
        self._world.settle()

    # The custom executor `e` of framework F.

    def subscribe(self, *received):
        tasks = [{"name": it, "task_id": {"value": it}, "agent_id": {"value": "S0"}} for it in received]
        self._world.call("SUBSCRIBE", stream=RecordingStream(self._lines), unacknowledged_tasks=tasks)

    def update(self, task, state):
        self._world.report(state, task)


class RecordingWorld(World):
    def __init__(self, lines):
        super().__init__()
        self._lines, self.machine = lines, RecordingMachine(lines)

    def send(self, pid, name, body):
        super().send(pid, name, body)
        match message := self.mail[-1][1]:
            case internal.StatusUpdateMessage(update=internal.StatusUpdate(status=status)):
                reason = [pb.TaskStatus.Reason.Name(status.reason)] * status.HasField("reason")
                words = ["UPDATE", status.task_id.value, pb.TaskState.Name(status.state), *reason]
            case internal.ReregisterSlaveMessage():
                words = ["REREGISTER", *(f"{it.task_id.value}={pb.TaskState.Name(it.state)}" for it in message.tasks)]
                words += [f"executor={it.executor_id.value}" for it in message.executor_infos]
            case internal.ExitedExecutorMessage():
                words = ["EXITED", message.executor_id.value]
            case internal.UpdateOperationStatusMessage():
                words = [pb.OperationState.Name(message.status.state)]
            case internal.UpdateSlaveMessage():  # It follows every registration.
                return
            case _:
                words = [message.DESCRIPTOR.name]
        self._lines.append(f"master <- {' '.join(words)}")

    def on_stopped(self):
        self._lines.append("the agent exits")


class RecordingMachine(Machine):
    def __init__(self, lines):
        super().__init__()
        self._lines, self.history = lines, "journal"

    def launch(self, run, command):
        super().launch(run, command)
        self._lines.append(f"machine <- start {run.executor_id}")

    def signal(self, key, number):
        [name] = [run.executor_id for run, _ in self.launches if run.container_id == key]
        self._lines.append(f"machine <- {signal.Signals(number).name} {name}")

    def change_volumes(self, created, destroyed):
        self._lines += [f"machine <- remove the directory of {it.id}" for it in destroyed]
        self._lines += [f"machine <- make the directory of {it.id}" for it in created]


class RecordingStream(Stream):
    def __init__(self, lines):
        super().__init__()
        self._lines = lines

    def send(self, event):
        event = Event.FromString(event)
        task = event.launch.task.task_id.value or event.kill.task_id.value or event.acknowledged.task_id.value
        self._lines.append(f"executor <- {Event.Type.Name(event.type)} {task}".rstrip())
