"""A custom executor that follows the v1 executor API, and sometimes hangs or crashes."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from offerd.model.resources.text_forms import parse_resources
from offerd.simulator.clock import Process
from offerd.simulator.faults.actors.host import Program
from offerd.simulator.faults.checks.oracle import TrackedTask
from offerd.simulator.faults.environment import Environment
from offerd.simulator.network import Pipe, VirtualStream
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Call, Event

EXECUTOR_COMMAND = "executor"
EXECUTOR_RESOURCES = parse_resources("cpus:0.5;mem:32")
RECONNECT_SECONDS = 0.7
IDLE_SECONDS = 3.0
LINGER_SECONDS = 1.9  # Less than the agent's shutdown grace period.

# An agent's side of the API. It takes a call and a way to open an event stream, and returns False if it refuses.
ExecutorApi: TypeAlias = Callable[[Call, Callable[[], VirtualStream]], bool]


class SimulatedExecutor:
    _agent: ExecutorApi

    def __init__(
        self, env: Environment, program: Program, find_agent: Callable[[], tuple[ExecutorApi, Process]]
    ) -> None:
        self._env, self._program, self._process, self._find_agent = env, program, program.process, find_agent
        self._name = program.run.executor_id
        self._tasks: dict[str, TrackedTask] = {}
        self._unacknowledged_tasks: dict[str, pb.TaskInfo] = {}
        self._unacknowledged_updates: dict[bytes, Call.Update] = {}
        self._calls: Pipe | None = None
        self._resent: set[bytes] = set()  # The UUIDs of the updates that the latest SUBSCRIBE carried.
        self._is_subscribed = False
        self._is_exiting = False  # An exiting executor keeps its tasks' resources, and takes no new task.
        program.on_abandoned = self._begin_exit
        env.oracle.acquire(self, self._process.host, program.run.framework_id, EXECUTOR_RESOURCES)
        self._process.on_death.append(self._on_death)
        if env.fault_chance(0.15):
            self._process.call_later(env.random.uniform(0, 8), program.exit, 1 << 8)
        self._process.call_later(10 if env.fault_chance(0.05) else env.random.random(), self._subscribe)

    def _begin_exit(self) -> None:
        self._is_exiting = True
        self._env.oracle.begin_dying(self)
        for task in self._tasks.values():
            self._env.oracle.stop(task)

    def _on_death(self) -> None:
        self._begin_exit()
        for holder in (self, *self._tasks.values()):
            self._env.oracle.release(holder)

    def _subscribe(self) -> None:
        self._agent, process = self._find_agent()
        calls = self._calls = Pipe(self._env.network, self._process, process, lambda: self._on_lost(calls))
        request = Call.Subscribe(
            unacknowledged_tasks=self._unacknowledged_tasks.values(),
            unacknowledged_updates=self._unacknowledged_updates.values(),
        )
        self._resent = set(self._unacknowledged_updates)
        self._call(Call(type=Call.SUBSCRIBE, subscribe=request))

    def _on_lost(self, calls: Pipe) -> None:
        if calls is not self._calls:
            return
        calls.close()
        self._calls, self._is_subscribed = None, False
        if self._program.outlives_agent:
            self._process.call_later(RECONNECT_SECONDS, self._subscribe)
        else:
            self._program.exit(1 << 8)

    def _call(self, call: Call) -> None:
        call.framework_id.value, call.executor_id.value = self._program.run.framework_id, self._name
        if self._calls:
            self._calls.send(self._arrive, self._agent, self._calls, call)

    def _arrive(self, agent: ExecutorApi, calls: Pipe, call: Call) -> None:
        """Runs in the agent's process when a call reaches it."""

        def open_stream() -> VirtualStream:
            events = Pipe(self._env.network, calls.target, calls.source, on_end=partial(self._on_lost, calls))
            return VirtualStream(events, partial(self._on_event, calls))

        self._env.trace.note(self._process.host, "gets from", self._name, call)
        if not agent(call, open_stream):
            calls.cut()

    def _on_event(self, calls: Pipe, encoded: bytes) -> None:
        if calls is not self._calls:
            return
        event = Event.FromString(encoded)
        self._env.trace.note(self._name, "gets", event)
        match event.type:
            case Event.SUBSCRIBED:
                self._is_subscribed = True
                for uuid, update in self._unacknowledged_updates.items():
                    if uuid not in self._resent:
                        self._call(Call(type=Call.UPDATE, update=update))
                self._process.call_later(IDLE_SECONDS, self._exit_if_idle)
            case Event.LAUNCH if not self._is_exiting:
                self._launch(event.launch.task)
            case Event.KILL:
                self._end(event.kill.task_id.value, pb.TASK_KILLED)
            case Event.ACKNOWLEDGED:
                task_id, uuid = event.acknowledged.task_id.value, event.acknowledged.uuid
                self._env.oracle.on_executor_acknowledged(self._env.oracle.tasks[task_id], uuid)
                self._unacknowledged_tasks.pop(task_id, None)
                self._unacknowledged_updates.pop(uuid, None)
            case Event.SHUTDOWN if not self._env.fault_chance(0.3):
                self._program.exit_slowly(0)

    def _launch(self, info: pb.TaskInfo) -> None:
        task = self._env.oracle.tasks[info.task_id.value]
        self._env.oracle.start(task)
        self._tasks[task.id], self._unacknowledged_tasks[task.id] = task, info
        for _ in range(self._env.random.randint(1, 3)):
            self._update(task.id, pb.TASK_RUNNING)
        self._process.call_later(task.seconds, self._end, task.id, pb.TASK_FINISHED)

    def _end(self, task_id: str, state: pb.TaskState.ValueType) -> None:
        if self._is_exiting or task_id not in self._tasks:
            return
        if len(self._tasks) == 1 and self._env.chance(0.6):  # Report the end first, and free the resources later.
            self._begin_exit()
            self._process.call_later(LINGER_SECONDS, self._program.exit, 0)
        else:
            self._env.oracle.stop(task := self._tasks.pop(task_id))
            self._env.oracle.release(task)
        self._update(task_id, state)

    def _exit_if_idle(self) -> None:
        if self._tasks or self._unacknowledged_updates:
            self._process.call_later(IDLE_SECONDS, self._exit_if_idle)
        else:
            self._program.exit(0)

    def _update(self, task_id: str, state: pb.TaskState.ValueType) -> None:
        uuid, source = self._env.random.randbytes(16), pb.TaskStatus.SOURCE_EXECUTOR
        status = pb.TaskStatus(task_id=pb.TaskID(value=task_id), state=state, source=source, uuid=uuid)
        update = self._unacknowledged_updates[uuid] = Call.Update(status=status)
        if self._is_subscribed:
            for _ in range(1 + self._env.fault_chance(0.1)):
                self._call(Call(type=Call.UPDATE, update=update))
