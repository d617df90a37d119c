"""Kills tasks and shuts executors down. An agent that is away is sent the message when it returns."""

from collections.abc import Sequence

import structlog

from offerd.master.state.master import Master
from offerd.master.state.records import Executor, Framework, Task
from offerd.master.tasks.reconciliation import reconcile_task
from offerd.model.identifiers import MAX_ID_BYTES
from offerd.model.tasks import MAX_EVICTION_SECONDS
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.steps import Job

EXECUTOR_TIMEOUT_SECONDS = 10  # How long an executor has to obey a kill, beyond the task's grace period.

_PREEMPTED = internal.KillCause(
    reason=pb.TaskStatus.REASON_CONTAINER_PREEMPTED,
    message="it was preempted, because the owner of the resources that it had borrowed wants them back",
)

# Bounds on the kills of unknown tasks that are kept for absent agents: for one framework, and for all together.
MAX_UNKNOWN_KILLS, MAX_KEPT_KILLS = 10_000, 100_000
UNSTORED_KILL_SECONDS = 0.2

_KILL = internal.KillTaskMessage.DESCRIPTOR.full_name

log = structlog.get_logger()


def kill(master: Master, framework: Framework, call: views.SchedulerCall.Kill) -> None:
    task_id, agent_id, policy = call.task_id, call.agent_id, call.kill_policy or None
    task = live = framework.tasks.get(task_id)
    if live and agent_id not in (b"", live.agent.id):
        task = agent.tasks.get((framework.id, task_id)) if (agent := master.agents.get(agent_id)) else None
    if task:
        send_kill(master, task, policy)
        return
    if (away := framework.unreachable_tasks.get(task_id)) and agent_id in (b"", away.agent.id):
        send_kill(master, away, policy)
    else:
        _keep_kill_of_unknown(master, framework, call)
    if live:
        log.warning("a kill names another agent than that of the live task", task_id=ids.text(task_id))
    else:
        reconcile_task(master, framework, task_id, agent_id)


def kill_for(master: Master, framework_id: str, task_ids: Sequence[str]) -> None:
    """Kill tasks on behalf of a framework that cannot subscribe. Those that are not known are passed over."""

    def steps(framework: Framework) -> Job:
        for task_id in map(ids.encode, task_ids):
            if (task := framework.tasks.get(task_id)) and task.allocation and not task.kill:
                send_kill(master, task)
            yield None

    if framework := master.frameworks.get(ids.encode(framework_id)):
        master.backlog.add(steps(framework))


def send_kill(master: Master, task: Task, policy: bytes | None = None, cause: internal.KillCause | None = None) -> None:
    """Ask the task's agent to kill it. `cause` explains a kill that the framework did not ask for.

    The agent may miss the message, so it is stored until the task ends. Most tasks end at once, so for a connected
    agent the write is put off briefly, and is then usually not needed.
    """
    encoded_cause = cause.SerializeToString() if cause else None
    task.kill = views.KillTaskMessage(
        framework_id=task.framework.id, task_id=task.id, kill_policy=policy, cause=encoded_cause
    ).SerializeToString()
    if cause or not task.agent.connected:
        _store_kill(master, task)
    else:
        if not master.kills.recent:
            master.clock.call_later(UNSTORED_KILL_SECONDS, master.backlog.begin, _store_recent_kills(master))
        master.kills.recent.append(task)
    repeat_kill(master, task)


def repeat_kill(master: Master, task: Task) -> None:
    if task.agent.connected:
        master.mailer.send(task.agent.pid, _KILL, task.kill)


def _store_recent_kills(master: Master) -> Job:
    tasks, master.kills.recent = master.kills.recent, []
    for task in tasks:
        _store_kill(master, task)
        yield None


def _store_kill(master: Master, task: Task) -> None:
    may_run = task.allocation or task.framework.unreachable_tasks.get(task.id) is task
    if may_run and master.registry.has_agent(task.agent.id):
        master.registry.kills.put(task.agent.id, (task.framework.id, task.id), task.kill)


def _keep_kill_of_unknown(master: Master, framework: Framework, call: views.SchedulerCall.Kill) -> None:
    """Keep the kill of an unknown task, since the task may be on an agent that has yet to re-register."""
    agent_id, key, kills = call.agent_id, (framework.id, call.task_id), master.registry.kills
    if agent_id:
        is_away = agent_id not in master.agents or master.agents.is_in_transition(agent_id)
        may_run = is_away and master.registry.has_agent(agent_id)
    else:
        may_run = bool(master.agents.recovered)
    kept = len(kills) + len(master.kills.without_agent)
    has_room = framework.kills_of_unknown_tasks < MAX_UNKNOWN_KILLS and kept < MAX_KEPT_KILLS
    if may_run and has_room and len(ids.raw(call.task_id)) <= MAX_ID_BYTES:
        framework.kills_of_unknown_tasks += 1
        message = views.KillTaskMessage(framework_id=key[0], task_id=key[1], kill_policy=call.kill_policy or None)
        if agent_id:
            kills.put(agent_id, key, message.SerializeToString())
        else:
            master.kills.without_agent[key] = message.SerializeToString()


def shut_down_executor(
    master: Master, framework: Framework, agent_id: bytes, executor_id: bytes, cause: internal.KillCause | None = None
) -> None:
    if (agent := master.agents.get(agent_id)) is None:
        return
    named = pb.ExecutorID.FromString(executor_id)
    message = internal.ShutdownExecutorMessage(executor_id=named, framework_id=framework.info.id, cause=cause)
    if executor := agent.executor(framework.id, executor_id):
        executor.shutdown = message
    if agent.connected:
        master.tell(agent.pid, message)


def preempt(master: Master, victim: Task | Executor) -> None:
    """End a task or an executor that runs on borrowed resources, which their owner wants back."""
    evict(master, victim, _PREEMPTED)


def evict(master: Master, victim: Task | Executor, cause: internal.KillCause) -> None:
    """End a task or an executor whether or not its framework agrees."""
    if isinstance(victim, Executor):
        for task in _live_tasks(victim):
            task.eviction = cause.reason if task.eviction is None else task.eviction
        shut_down_executor(master, victim.framework, victim.agent.id, victim.spec.id, cause)
        return
    victim.eviction = cause.reason
    send_kill(master, victim, cause=cause)
    if victim.executor_id:
        policy = pb.KillPolicy.FromString(views.Task.FromString(victim.listing.encoded).kill_policy)
        grace = min(policy.grace_period.nanoseconds / 1e9, MAX_EVICTION_SECONDS)
        master.clock.call_later(grace + EXECUTOR_TIMEOUT_SECONDS, _shut_down_if_ignored, master, victim, cause)


def _shut_down_if_ignored(master: Master, task: Task, cause: internal.KillCause) -> None:
    """Shut down an executor that ignores the kill. A preemption never ends a task that borrows nothing."""
    if task.allocation and (executor := task.agent.executor(task.framework.id, task.executor_id)):
        if cause is not _PREEMPTED:
            message = f"its executor did not end task '{ids.text(task.id)}', although {cause.message}"
            evict(master, executor, internal.KillCause(reason=cause.reason, message=message))
        elif all(_borrows(sibling) for sibling in _live_tasks(executor)):
            evict(master, executor, cause)


def _live_tasks(executor: Executor) -> list[Task]:
    return [
        task
        for task in executor.agent.tasks.values()
        if task.framework is executor.framework and task.executor_id == executor.spec.id and task.allocation
    ]


def _borrows(task: Task) -> bool:
    return bool(task.allocation and any(kind.revocable for kind in task.allocation.resources.kinds()))
