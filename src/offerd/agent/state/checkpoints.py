"""What the agent stores, and how it is read back. Nothing is stored for a framework that does not checkpoint.

The tables, and their keys:

    agent        info: AgentInfo; resources: dynamic reservations and volumes; drain: DrainConfig; boot: the boot ID;
                 history: the ID of the supervisor's journal; doomed: destroyed volumes that are still on disk
    frameworks   FRAMEWORK
    executors    CONTAINER, until its process has ended
    containers   KEY of a container launched through the API: until it is removed, or its parent ends
    tasks        FRAMEWORK NUL TASK, until its last update is acknowledged
    updates      FRAMEWORK NUL TASK NUL NUMBER: StatusUpdate, until it is acknowledged
    operations   UUID: Operation, until its status is acknowledged

Records that are not protobuf are MessagePack maps, so a field with a default can be added without a new version.
"""

from msgspec import Struct, field, msgpack

from offerd.agent.allotments import allotment_of
from offerd.agent.host import Run, Volume
from offerd.agent.state import budgets
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorPhase, TaskPhase
from offerd.agent.state.records import (
    ApiContainer,
    AppliedOperation,
    Executor,
    ExecutorKind,
    Framework,
    KillCause,
    PendingUpdate,
    ReleasedResources,
    Task,
    TaskState,
    Termination,
)
from offerd.model.resources.algebra import NOTHING, Resources
from offerd.model.resources.decoding import from_encoded, from_messages
from offerd.model.resources.encoding import encode_resources
from offerd.model.resources.operations import needs_checkpoint
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

AGENT, FRAMEWORKS, EXECUTORS, TASKS = "agent", "frameworks", "executors", "tasks"
UPDATES, OPERATIONS, CONTAINERS = "updates", "operations", "containers"
_INFO, _RESOURCES, _DRAIN, _BOOT, _HISTORY = b"info", b"resources", b"drain", b"boot", b"history"
_VOLUMES_TO_REMOVE = b"doomed"
_NUMBER_BYTES = 8


class _SavedFramework(Struct):
    info: bytes
    pid: str
    terminating: bool


class _SavedExecutor(Struct):
    run: Run
    info: bytes
    user: str | None
    kind: ExecutorKind
    phase: ExecutorPhase
    volumes: dict[str, Volume]
    variables: dict[str, str]
    driver: str
    group: str
    shares_limits: bool
    checks: bytes
    shutdown_grace: float
    kill_grace: float
    pid: int
    has_reported: bool
    termination: Termination | None = field(name="verdict")
    kill_at: float | None
    expires_at: float | None
    time_limit: float = 0
    released: list[ReleasedResources] = field(default_factory=list)
    is_docker: bool = False


class _SavedTask(Struct):
    framework_id: str
    id: str
    container_id: str
    body: bytes
    volumes: dict[str, Volume]
    state: int
    statuses: list[bytes]
    acknowledged: list[bytes]
    updates_made: int
    cause: KillCause | None = None


def save_identity(agent: Agent) -> None:
    agent.store.put(AGENT, _INFO, agent.info().SerializeToString())
    agent.store.put(AGENT, _BOOT, agent.config.boot_id.encode())


def forget_identity(agent: Agent) -> None:
    agent.store.delete(AGENT, _INFO)


def forget_all_but_resources(agent: Agent) -> None:
    for table in (AGENT, FRAMEWORKS, EXECUTORS, TASKS, UPDATES, OPERATIONS, CONTAINERS):
        for key in agent.store.load(table):
            if table != AGENT or key not in (_RESOURCES, _VOLUMES_TO_REMOVE):
                agent.store.delete(table, key)


def has_rebooted(agent: Agent) -> bool:
    return agent.store.load(AGENT).get(_BOOT, boot := agent.config.boot_id.encode()) != boot


def continues_history(agent: Agent, history: str) -> bool:
    """Store the ID of the supervisor's journal, and return whether it is the one that was stored before."""
    if not history or agent.store.load(AGENT).get(_HISTORY) == history.encode():
        return bool(history)
    agent.store.put(AGENT, _HISTORY, history.encode())
    return False


def save_resources(agent: Agent) -> None:
    total = agent.total
    agent.store.put_lazily(AGENT, _RESOURCES, lambda: msgpack.encode(encode_resources(total.filter(needs_checkpoint))))


def save_volumes_to_remove(agent: Agent) -> None:
    agent.store.put(AGENT, _VOLUMES_TO_REMOVE, msgpack.encode(list(agent.volumes_to_remove)))


def set_drain(agent: Agent, drain: pb.DrainConfig | None) -> None:
    """Begin or end a drain, and store that."""
    agent.drain, agent.drain_started_at = drain, agent.clock.time()
    if drain is None:
        agent.store.delete(AGENT, _DRAIN)
    else:
        agent.store.put(AGENT, _DRAIN, drain.SerializeToString())


def save_framework(agent: Agent, framework: Framework) -> None:
    if framework.checkpoint:
        saved = _SavedFramework(framework.info, framework.pid, framework.terminating)
        agent.store.put(FRAMEWORKS, framework.id.encode(), msgpack.encode(saved))


def forget_framework(agent: Agent, framework: Framework) -> None:
    if framework.checkpoint:
        agent.store.delete(FRAMEWORKS, framework.id.encode())


def save_executor(agent: Agent, executor: Executor) -> None:
    if executor.framework.checkpoint:
        saved = _SavedExecutor(*(getattr(executor, name) for name in _SavedExecutor.__struct_fields__))
        agent.store.put(EXECUTORS, executor.run.container_id.encode(), msgpack.encode(saved))


def forget_executor(agent: Agent, executor: Executor) -> None:
    if executor.framework.checkpoint:
        agent.store.delete(EXECUTORS, executor.run.container_id.encode())


def save_container(agent: Agent, container: ApiContainer) -> None:
    if container.is_stored:
        agent.store.put(CONTAINERS, container.run.container_id.encode(), msgpack.encode(container))


def forget_container(agent: Agent, container: ApiContainer) -> None:
    if container.is_stored:
        agent.store.delete(CONTAINERS, container.run.container_id.encode())


def save_task(agent: Agent, task: Task) -> None:
    if task.framework.checkpoint:
        container_id = task.executor.run.container_id if task.executor else ""
        saved = _SavedTask(
            *(task.framework.id, task.id, container_id, task.body, task.volumes),
            *(task.state, task.statuses, task.acknowledged, task.updates_made, task.cause),
        )
        agent.store.put(TASKS, _task_key(task), msgpack.encode(saved))


def forget_task(agent: Agent, task: Task) -> None:
    if task.framework.checkpoint:
        agent.store.delete(TASKS, _task_key(task))


def save_update(agent: Agent, task: Task, pending: PendingUpdate) -> None:
    if task.framework.checkpoint:
        agent.store.put(UPDATES, _update_key(task, pending), pending.update)


def forget_update(agent: Agent, task: Task, pending: PendingUpdate) -> None:
    if task.framework.checkpoint:
        agent.store.delete(UPDATES, _update_key(task, pending))


def save_operation(agent: Agent, uuid: bytes, operation: AppliedOperation) -> None:
    agent.store.put(OPERATIONS, uuid, operation.body)


def forget_operation(agent: Agent, uuid: bytes) -> None:
    agent.store.delete(OPERATIONS, uuid)


def _task_key(task: Task) -> bytes:
    return f"{task.framework.id}\0{task.id}".encode()


def _update_key(task: Task, pending: PendingUpdate) -> bytes:
    return b"%b\0%b" % (_task_key(task), pending.number.to_bytes(_NUMBER_BYTES))


def load_identity(agent: Agent) -> tuple[pb.AgentInfo | None, Resources]:
    """Load the volumes that await removal. Return the stored AgentInfo, and the dynamic reservations and volumes."""
    rows = agent.store.load(AGENT)
    if row := rows.get(_VOLUMES_TO_REMOVE):
        agent.volumes_to_remove = dict.fromkeys(msgpack.decode(row, type=list[Volume]), "")
    info = pb.AgentInfo.FromString(rows[_INFO]) if _INFO in rows else None
    return info, from_encoded(msgpack.decode(rows[_RESOURCES])) if _RESOURCES in rows else NOTHING


def load_work(agent: Agent) -> None:
    """Load all the records but the agent's identity. This starts no timer and sends nothing."""
    for key, row in agent.store.load(FRAMEWORKS).items():
        saved = msgpack.decode(row, type=_SavedFramework)
        framework = agent.add_framework(key.decode())
        framework.set_info(pb.FrameworkInfo.FromString(saved.info), saved.pid)
        framework.terminating = saved.terminating
    executors = [msgpack.decode(row, type=_SavedExecutor) for row in agent.store.load(EXECUTORS).values()]
    for executor in sorted(executors, key=lambda it: it.run.parent):  # Parents first.
        _load_executor(agent, executor)
    containers = [msgpack.decode(row, type=ApiContainer) for row in agent.store.load(CONTAINERS).values()]
    for container in sorted(containers, key=lambda it: it.run.parent):
        container.launched = True
        agent.add_container(container)
    for row in agent.store.load(TASKS).values():
        _load_task(agent, msgpack.decode(row, type=_SavedTask))
    for key, row in agent.store.load(UPDATES).items():
        update = internal.StatusUpdate.FromString(row)
        task = agent.frameworks[update.framework_id.value].tasks[update.status.task_id.value]
        number = int.from_bytes(key[-_NUMBER_BYTES:])
        pending = task.pending[update.uuid] = PendingUpdate(number, update.status.state, row)
        task.framework.pending_bytes += budgets.pending_size(task, pending)
    agent.operations = {uuid: AppliedOperation(row) for uuid, row in agent.store.load(OPERATIONS).items()}
    if (drain := agent.store.load(AGENT).get(_DRAIN)) is not None:
        agent.drain, agent.drain_started_at = pb.DrainConfig.FromString(drain), agent.clock.time()


def _load_executor(agent: Agent, saved: _SavedExecutor) -> None:
    framework = agent.frameworks[saved.run.framework_id]
    fields = {name: getattr(saved, name) for name in saved.__struct_fields__}
    parent = agent.executors.get(saved.run.parent)
    launched = saved.kind is not ExecutorKind.DEFAULT
    agent.add_executor(Executor(framework=framework, parent=parent, launched=launched, **fields))


def _load_task(agent: Agent, saved: _SavedTask) -> None:
    framework, executor = agent.frameworks[saved.framework_id], agent.executors.get(saved.container_id)
    task = Task(saved.id, framework, executor, saved.body, saved.volumes, TaskState(saved.state), saved.statuses)
    task.acknowledged, task.updates_made, task.cause = saved.acknowledged, saved.updates_made, saved.cause
    task.phase = TaskPhase.TERMINATED if task.ended else TaskPhase.LAUNCHED if executor else TaskPhase.PENDING
    framework.tasks[task.id] = task
    if executor and not task.ended:
        executor.tasks[task.id] = task
        body = pb.Task.FromString(task.body)
        task.allotment, task.resources = allotment_of(body.resources, body.limits), from_messages(body.resources)
