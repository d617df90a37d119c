"""How much a framework and its executors may make the agent keep, store and send. Past that, they are refused."""

from google.protobuf.message import Message

from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Framework, PendingUpdate, Task
from offerd.model.errors import UnavailableError
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb

MAX_PENDING_UPDATES = 10_000  # For each task.
MAX_PENDING_BYTES = 64 << 20  # One framework's unacknowledged updates, with the ended tasks that they keep here.
MAX_PENDING_BYTES_OF_ALL = 256 << 20
ASSURED_PENDING_BYTES = 4 << 20  # Each framework may have this much, whatever the others have.
SMALL_UPDATE_BYTES = 4 << 10  # Such an update is always sent, and always taken if it is a task's last.
RECORD_BYTES = 1 << 10  # What the records of one update cost beside its bytes.
STORED_BYTES_PER_SECOND = 32 << 20
STORING_BURST_SECONDS = 4.0
# A link that is too far behind is closed, and the tasks of all frameworks that do not checkpoint are lost with it.
MAX_UNSENT_BYTES = 8 << 20  # For each framework.
MAX_UNSENT_BYTES_OF_ALL = 64 << 20
MAX_UNREAD_BYTES = 16 << 20  # Messages for an executor that is further behind are dropped.


def pending_size(task: Task, pending: PendingUpdate) -> int:
    return RECORD_BYTES + len(pending.update) + (len(task.body) if pending.state in TERMINAL_TASK_STATES else 0)


def has_room(agent: Agent, framework: Framework, size: int = 0) -> bool:
    """Whether the framework may have one more unacknowledged update of this size."""
    if (wanted := framework.pending_bytes + size) <= ASSURED_PENDING_BYTES:
        return True
    total = sum(it.pending_bytes for it in agent.frameworks.values())
    return wanted <= MAX_PENDING_BYTES and total + size <= MAX_PENDING_BYTES_OF_ALL


def describe_backlog(framework: Framework) -> str:
    return f"The framework has yet to acknowledge {framework.pending_bytes >> 20} MB of updates on this agent"


def admit_update(agent: Agent, task: Task, status: pb.TaskStatus) -> None:
    """Raise `UnavailableError` if an executor's update would pass one of its framework's bounds."""
    framework, size, is_last = task.framework, status.ByteSize(), status.state in TERMINAL_TASK_STATES
    if not (has_room(agent, framework, size) or (is_last and size <= SMALL_UPDATE_BYTES)):
        raise UnavailableError(describe_backlog(framework))
    if is_last:
        return
    if len(task.pending) >= MAX_PENDING_UPDATES:
        raise UnavailableError(f"The framework has yet to acknowledge {MAX_PENDING_UPDATES} updates of this task")
    if not may_store(agent, task, size):
        raise UnavailableError(f"The agent stores {STORED_BYTES_PER_SECOND >> 20} MB a second for one framework")


def may_store(agent: Agent, task: Task, size: int) -> bool:
    """Count an update that is not terminal against the framework's rate of writes. Each rewrites its whole task."""
    framework, now = task.framework, agent.clock.monotonic()
    if framework.stored_until > now + STORING_BURST_SECONDS:
        return False
    cost = (size + len(task.body)) * framework.checkpoint / STORED_BYTES_PER_SECOND
    framework.stored_until = max(framework.stored_until, now) + cost
    return True


def may_send(agent: Agent, framework: Framework, to: str = "") -> bool:
    """Whether few enough of the framework's large messages still wait to leave the agent."""
    backlog = agent.link.held_bytes + agent.mailer.backlog(to or agent.config.master)
    framework.unsent_bytes = min(framework.unsent_bytes, backlog)
    return framework.unsent_bytes <= MAX_UNSENT_BYTES and backlog <= MAX_UNSENT_BYTES_OF_ALL


def send(agent: Agent, framework: Framework, message: Message, to: str = "") -> None:
    """Send a message as `Agent.send` does, and count it against the framework's bound."""
    body = message.SerializeToString()
    framework.unsent_bytes += len(body)
    agent.link.held_bytes += len(body)
    agent.send_encoded(type(message), body, to)
    agent.when_durable(_on_sent, agent, len(body))


def _on_sent(agent: Agent, size: int) -> None:
    agent.link.held_bytes -= size
