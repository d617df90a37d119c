"""RunTaskMessage and RunTaskGroupMessage, from the order to a task that has an executor.

`_run` validates the order, `_start_or_wait` may hold it in `pending_launches`, and `_hand_over` gives the tasks to
their executor. A task that gets no further is sent a terminal update, by `_refuse` or `_fail`.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import structlog

from offerd.agent import container_resources, updates
from offerd.agent.allotments import allotment_of
from offerd.agent.executors import command_executor, custom_executor, default_executor, runs, terminations
from offerd.agent.executors.environment import container_of
from offerd.agent.host import HostError, Run
from offerd.agent.protocol import frameworks, pending_launches, volumes
from offerd.agent.protocol.unsupported import unsupported_in_executor, unsupported_in_task
from offerd.agent.state import budgets, checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorPhase
from offerd.agent.state.records import (
    Executor,
    ExecutorKind,
    Framework,
    KillCause,
    PendingLaunch,
    QueuedLaunch,
    Task,
    Termination,
)
from offerd.model.access.acls import Acls
from offerd.model.access.evaluator import Evaluator, Permits
from offerd.model.access.redaction import hide_secrets
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.model.resources.algebra import NOTHING, Resources
from offerd.model.resources.decoding import from_messages
from offerd.model.resources.operations import needs_checkpoint
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Event

log = structlog.get_logger()

_COPIED_FIELDS = frozenset(
    {"name", "task_id", "agent_id", "resources", "labels", "discovery", "container", "health_check", "kill_policy"}
    | {"max_completion_time"}
)


class LaunchOrder(NamedTuple):
    message: internal.RunTaskMessage | internal.RunTaskGroupMessage
    tasks: Sequence[pb.TaskInfo]
    executor: pb.ExecutorInfo
    kind: ExecutorKind

    @property
    def is_command(self) -> bool:
        return self.kind is ExecutorKind.COMMAND

    @property
    def executor_id(self) -> str:
        return self.executor.executor_id.value

    def event(self) -> bytes:
        """The LAUNCH or LAUNCH_GROUP event for a custom executor."""
        if isinstance(self.message, internal.RunTaskMessage):
            return Event(type=Event.LAUNCH, launch=Event.Launch(task=self.message.task)).SerializeToString()
        group = Event.LaunchGroup(task_group=self.message.task_group)
        return Event(type=Event.LAUNCH_GROUP, launch_group=group).SerializeToString()

    @property
    def wants_new_executor(self) -> bool | None:
        """Whether the master expects a new executor, and has charged for it. None if the master does not say."""
        return self.message.launch_executor if self.message.HasField("launch_executor") else None


def run_task(agent: Agent, message: internal.RunTaskMessage) -> None:
    task = message.task
    if task.HasField("executor"):
        order = LaunchOrder(message, [task], task.executor, _kind(task.executor))
    else:
        order = LaunchOrder(message, [task], command_executor.executor_info(task), ExecutorKind.COMMAND)
    _run(agent, order, message.pid)


def run_task_group(agent: Agent, message: internal.RunTaskGroupMessage) -> None:
    _run(agent, LaunchOrder(message, message.task_group.tasks, message.executor, _kind(message.executor)), None)


def _kind(executor: pb.ExecutorInfo) -> ExecutorKind:
    return ExecutorKind.DEFAULT if executor.type == pb.ExecutorInfo.DEFAULT else ExecutorKind.CUSTOM


def _run(agent: Agent, order: LaunchOrder, pid: str | None) -> None:
    info = order.message.framework
    if not _is_current(agent, order):
        return
    framework = frameworks.admit(agent, info, pid)
    order.executor.framework_id.value = framework.id
    termination = _unauthorized(agent, order) or _refusal(agent, framework, order)
    now = agent.clock.monotonic()
    tasks = [Task(task.task_id.value, framework, None, _body(task, order), received_at=now) for task in order.tasks]
    framework.tasks |= {task.id: task for task in tasks}
    if termination:
        _refuse(agent, order, tasks, termination)
    else:
        _start_or_wait(agent, framework, order, tasks)


def _start_or_wait(agent: Agent, framework: Framework, order: LaunchOrder, tasks: list[Task]) -> None:
    for task, info in zip(tasks, order.tasks, strict=True):
        task.resources = from_messages(info.resources)
    existing, parts = framework.executors.get(order.executor_id), [task.resources for task in tasks]
    if brings_executor := not (existing or order.is_command or order.wants_new_executor is False):
        parts.append(from_messages(order.executor.resources))
    resources, is_refused = Resources.sum(parts), _executor_mismatch(order, existing)
    if existing and not is_refused:
        container_resources.reuse(agent, existing, resources)
    is_first = order.executor_id not in framework.pending_launches
    if order.is_command and order.tasks[0].HasField("runs_after"):  # It gets resources that a live task has.
        if is_first and command_executor.can_join_series(framework, order.tasks[0]):
            _start(agent, order, tasks)
        else:
            _refuse(agent, order, tasks, terminations.TURN_DID_NOT_COME)
        return
    if is_first and (is_refused or pending_launches.admits(agent, resources)):
        _start(agent, order, tasks)
        return
    new_executor = order.executor.SerializeToString() if brings_executor else b""
    outcomes = partial(_start, agent, order, tasks), partial(_refuse, agent, order, tasks)
    launch = PendingLaunch(tasks, order.executor_id, new_executor, resources, agent.clock.monotonic(), *outcomes)
    pending_launches.add(agent, launch)


def _start(agent: Agent, order: LaunchOrder, tasks: list[Task]) -> None:
    framework = tasks[0].framework
    existing = framework.executors.get(order.executor_id)
    if termination := _executor_mismatch(order, existing):
        _refuse(agent, order, tasks, termination)
    else:
        _hand_over(agent, order, tasks, existing or _new_executor(agent, framework, order), is_new=not existing)


def _is_current(agent: Agent, order: LaunchOrder) -> bool:
    """Whether to act on the order. The agent's next registration tells the master of a task that was ignored."""
    if not order.message.framework.id.value:
        return False
    task_ids = {task.task_id.value for task in order.tasks}
    if len(task_ids) < max(1, len(order.tasks)) or any(task.agent_id.value != agent.id for task in order.tasks):
        return False
    framework = agent.frameworks.get(order.message.framework.id.value)
    if framework and framework.terminating:
        framework.is_stale_at_master = True
        return False
    return not (framework and any(it in framework.tasks for it in task_ids))


def _body(info: pb.TaskInfo, order: LaunchOrder) -> bytes:
    copied = {field.name: value for field, value in info.ListFields() if field.name in _COPIED_FIELDS}
    task = pb.Task(framework_id=order.message.framework.id, state=pb.TASK_STAGING, **copied)
    hide_secrets(task.container)
    hide_secrets(task.health_check)
    for name, limit in info.limits.items():
        task.limits[name].value = limit.value
    if not order.is_command:
        task.executor_id.CopyFrom(order.executor.executor_id)
    for command in (order.executor.command, info.command):
        if command.HasField("user"):
            task.user = command.user
    return task.SerializeToString()


def _unauthorized(agent: Agent, order: LaunchOrder) -> Termination | None:
    if agent.config.acls is None:
        return None
    info = order.message.framework
    inherited = order.executor.command.user or info.user
    users = [task.command.user or inherited for task in order.tasks] + [inherited] * (order.kind is ExecutorKind.CUSTOM)
    try:
        _permits(agent, info).require("run_tasks", users)
    except ForbiddenError as error:
        is_group = isinstance(order.message, internal.RunTaskGroupMessage)
        reason = pb.TaskStatus.REASON_TASK_GROUP_UNAUTHORIZED if is_group else pb.TaskStatus.REASON_TASK_UNAUTHORIZED
        return Termination(pb.TASK_ERROR, reason, str(error))
    return None


def _may_run_as_root(agent: Agent, order: LaunchOrder) -> bool:
    """Both the master and the agent's own ACLs must allow it. A task group has no DOCKER containers."""
    is_vouched = isinstance(order.message, internal.RunTaskMessage) and order.message.may_run_as_root
    return is_vouched and _permits(agent, order.message.framework).allow("run_tasks", "root")


@cache
def _evaluator(acls: Acls | None) -> Evaluator:
    return Evaluator(acls)


def _permits(agent: Agent, info: pb.FrameworkInfo) -> Permits:
    """What the agent's own ACLs allow. The master has checked a user's rights."""
    return _evaluator(agent.config.acls).permits(info.principal or None)


def _refusal(agent: Agent, framework: Framework, order: LaunchOrder) -> Termination | None:
    if not budgets.has_room(agent, framework):
        return Termination(pb.TASK_DROPPED, None, budgets.describe_backlog(framework))
    if agent.drain is not None:
        message = "Task was received while agent was already draining"
        return Termination(pb.TASK_DROPPED, pb.TaskStatus.REASON_AGENT_DRAINING, message)
    versions = [it.uuid.value for it in order.message.resource_version_uuids if not it.HasField("resource_provider_id")]
    if versions and agent.resource_version not in versions:
        return Termination(pb.TASK_DROPPED, pb.TaskStatus.REASON_INVALID_OFFERS, "Task assumes outdated resource state")
    for resources in (order.executor.resources, *(task.resources for task in order.tasks)):
        try:
            made = from_messages(resources).filter(needs_checkpoint)
        except InvalidError as error:
            return Termination(pb.TASK_ERROR, pb.TaskStatus.REASON_TASK_INVALID, str(error))
        if made not in agent.total:
            message = f"The checkpointed resources being used by the task are unknown to the agent: {made}"
            return Termination(pb.TASK_DROPPED, pb.TaskStatus.REASON_RESOURCES_UNKNOWN, message)
    run_by_agent = () if order.kind is ExecutorKind.CUSTOM else order.tasks
    if lacking := list(chain(*map(unsupported_in_task, run_by_agent), unsupported_in_executor(order.executor))):
        return terminations.launch_failure(f"offerd does not support {', '.join(dict.fromkeys(lacking))}")
    return None


def _executor_mismatch(order: LaunchOrder, existing: Executor | None) -> Termination | None:
    if existing is None:
        if order.is_command or order.wants_new_executor is not False:
            return None
        message = "No executor is expected to launch and there is none running"
    elif order.is_command or existing.kind is not order.kind or order.wants_new_executor:
        message = "Master wants to launch executor, but one already exists"
    elif existing.phase is ExecutorPhase.TERMINATING:
        message = "Executor terminating"
    else:
        return None
    return Termination(pb.TASK_DROPPED, pb.TaskStatus.REASON_EXECUTOR_TERMINATED, message)


def _refuse(agent: Agent, order: LaunchOrder, tasks: list[Task], termination: Termination) -> None:
    existing = tasks[0].framework.executors.get(order.executor_id)
    _log_failure(tasks[0], termination)
    for task in tasks:
        updates.generate(agent, task, *termination)
    if order.is_command or order.wants_new_executor is False:
        return
    # The master counts an executor that will not start. It must hear of an exit: this one's, or the old one's.
    if existing is None or existing.is_command:
        runs.report_exit(agent, tasks[0].framework.id, order.executor_id, None)
    elif order.wants_new_executor:
        frameworks.shut_down_executor(agent, existing, KillCause("the master ordered a new executor with the same ID"))


def _new_executor(agent: Agent, framework: Framework, order: LaunchOrder) -> Executor:
    info, config = order.executor, agent.config
    user = info.command.user if info.command.HasField("user") else order.message.framework.user
    own_grace = runs.seconds_in(info.shutdown_grace_period) if info.HasField("shutdown_grace_period") else None
    executor = Executor(
        run=Run(agent.id, framework.id, info.executor_id.value, agent.new_container_id()),
        framework=framework,
        info=info.SerializeToString(),
        user=user if config.switch_user else None,
        kind=order.kind,
        phase=ExecutorPhase.REGISTERING if order.kind is ExecutorKind.CUSTOM else ExecutorPhase.RUNNING,
        shutdown_grace=config.executor_shutdown_grace_period if own_grace is None else own_grace,
    )
    return agent.add_executor(executor)


def _hand_over(agent: Agent, order: LaunchOrder, tasks: list[Task], executor: Executor, *, is_new: bool) -> None:
    holders = [executor] * len(tasks)
    if order.kind is ExecutorKind.DEFAULT:
        group = agent.new_container_id()
        holders = [default_executor.add_child(agent, executor, info, group) for info in order.tasks]
    for task, holder in zip(tasks, holders, strict=True):
        task.executor, holder.tasks[task.id] = holder, task
    try:
        _prepare_sandboxes(agent, order, tasks, executor, is_new=is_new)
    except HostError as error:
        _fail(agent, tasks, executor, terminations.launch_failure(str(error)), is_new=is_new)
        return
    may_run_as_root = _may_run_as_root(agent, order)
    if order.kind is not ExecutorKind.CUSTOM:
        for holder, info in zip(holders, order.tasks, strict=True):
            command_executor.start(agent, holder, info, may_run_as_root=may_run_as_root)
        return
    for task in tasks:
        checkpoints.save_task(agent, task)
    if is_new:
        custom_executor.start(agent, executor, order.executor, may_run_as_root=may_run_as_root)
    custom_executor.deliver(agent, executor, QueuedLaunch(tasks, order.event()))


def _prepare_sandboxes(
    agent: Agent, order: LaunchOrder, tasks: list[Task], executor: Executor, *, is_new: bool
) -> None:
    for task, info in zip(tasks, order.tasks, strict=True):
        task.volumes = container_resources.wanted_by(info.resources)
        task.allotment = allotment_of(info.resources, info.limits)
        volumes.require_fresh(agent, task.volumes.values())
    if is_new:
        executor.volumes = container_resources.wanted_by(order.executor.resources)
        volumes.require_fresh(agent, executor.volumes.values())
        agent.host.open_sandbox(executor.run, executor.user)
    container_resources.apply(agent, executor)
    if order.kind is ExecutorKind.DEFAULT:
        default_executor.open_sandboxes(agent, executor, tasks)
    _join_networks(agent, order, tasks, executor, is_new=is_new)


def _join_networks(agent: Agent, order: LaunchOrder, tasks: list[Task], executor: Executor, *, is_new: bool) -> None:
    """An executor may map the ports of the tasks that it starts with, and a task those of its executor."""
    if is_new and not order.is_command and (container := container_of(agent, executor, order.executor)):
        resources = chain(order.executor.resources, *(info.resources for info in order.tasks))
        agent.host.join_networks(executor.run, container, resources)
    for task, info in zip(tasks, order.tasks, strict=True):
        if (holder := task.executor) and holder.is_command and (container := container_of(agent, holder, info)):
            agent.host.join_networks(holder.run, container, chain(info.resources, order.executor.resources))


def _fail(agent: Agent, tasks: list[Task], executor: Executor, termination: Termination, *, is_new: bool) -> None:
    _log_failure(tasks[0], termination)
    for task in tasks:
        task.resources = NOTHING  # No executor has had them.
        if task.executor and task.executor.parent:
            runs.finish(agent, task.executor, termination, None)
        elif not is_new:
            updates.generate(agent, task, *termination)
    if is_new:
        runs.finish(agent, executor, termination, None)


def _log_failure(task: Task, termination: Termination) -> None:
    log.warning("cannot run a task", task_id=task.id, framework_id=task.framework.id, reason=termination.message)
