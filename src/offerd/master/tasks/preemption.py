"""Ends tasks and executors that run on borrowed resources, when the owner of those resources wants them."""

from offerd.master.state.master import Master
from offerd.master.state.records import Executor, Task
from offerd.master.tasks.kills import send_kill, shut_down_executor
from offerd.model.tasks import MAX_EVICTION_SECONDS
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

EXECUTOR_TIMEOUT_SECONDS = 10  # How long an executor has to obey a kill, beyond the task's grace period.

_CAUSE = internal.KillCause(
    reason=pb.TaskStatus.REASON_CONTAINER_PREEMPTED,
    message="it was preempted, because the owner of the resources that it had borrowed wants them back",
)


def preempt(master: Master, victim: Task | Executor) -> None:
    if isinstance(victim, Executor):
        for task in _live_tasks(victim):
            task.preempted = True
        shut_down_executor(master, victim.framework, victim.agent.id, victim.spec.id, _CAUSE)
        return
    victim.preempted = True
    send_kill(master, victim, cause=_CAUSE)
    if victim.executor_id:
        policy = pb.KillPolicy.FromString(views.Task.FromString(victim.listing.encoded).kill_policy)
        grace = min(policy.grace_period.nanoseconds / 1e9, MAX_EVICTION_SECONDS)
        master.clock.call_later(grace + EXECUTOR_TIMEOUT_SECONDS, _shut_down_if_ignored, master, victim)


def _shut_down_if_ignored(master: Master, task: Task) -> None:
    """Shut down an executor that ignores the kill, unless that would end a task that borrows nothing."""
    executor = task.agent.executor(task.framework.id, task.executor_id)
    if task.allocation and executor and all(_borrows(sibling) for sibling in _live_tasks(executor)):
        preempt(master, executor)


def _live_tasks(executor: Executor) -> list[Task]:
    return [
        task
        for task in executor.agent.tasks.values()
        if task.framework is executor.framework and task.executor_id == executor.spec.id and task.allocation
    ]


def _borrows(task: Task) -> bool:
    return bool(task.allocation and any(kind.revocable for kind in task.allocation.resources.kinds()))
