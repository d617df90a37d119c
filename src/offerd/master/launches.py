"""The LAUNCH and LAUNCH_GROUP operations of one ACCEPT."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offerd.allocator import Acceptance
from offerd.master.authority import authorize_tasks
from offerd.master.records import Agent, Executor, Framework, Listing, Task, TaskState, user_named
from offerd.master.state import Master
from offerd.master.statuses import Reason
from offerd.master.tasks import add_executor, add_task, refuse_task
from offerd.master.validation.claims import Claim, check_together
from offerd.master.validation.executors import ExecutorSpec, group_executor, task_executor
from offerd.master.validation.tasks import check_grouped_task, check_lone_task, check_task, shares_cgroups
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.model.resources import Resources
from offerd.model.secrecy import shown_containers, shown_health_checks
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

_RUN_TASK = internal.RunTaskMessage.DESCRIPTOR.full_name
_RUN_TASK_GROUP = internal.RunTaskGroupMessage.DESCRIPTOR.full_name


@dataclass(slots=True)
class Launcher:
    master: Master
    framework: Framework
    agent: Agent
    role: str
    acceptance: Acceptance

    def launch(self, operation: views.Offer.Operation) -> None:
        """Each task stands or falls alone."""
        for task in operation.launch.task_infos:
            try:
                _check_no_id(operation)
                self._launch_task(task)
            except InvalidError as error:
                fail_tasks(self.master, self.framework, [task], pb.TaskStatus.REASON_TASK_INVALID, str(error))
            except ForbiddenError as error:
                fail_tasks(self.master, self.framework, [task], pb.TaskStatus.REASON_TASK_UNAUTHORIZED, str(error))

    def launch_group(self, operation: views.Offer.Operation) -> None:
        """All of a group's tasks are launched, or none."""
        group = operation.launch_group
        if tasks := group.task_group.tasks[:]:
            try:
                _check_no_id(operation)
                self._launch_group(group, tasks)
            except InvalidError as error:
                fail_tasks(self.master, self.framework, tasks, pb.TaskStatus.REASON_TASK_GROUP_INVALID, str(error))
            except ForbiddenError as error:
                fail_tasks(self.master, self.framework, tasks, pb.TaskStatus.REASON_TASK_GROUP_UNAUTHORIZED, str(error))

    def _launch_task(self, task: views.TaskInfo) -> None:
        claim = check_task(task, self.framework, self.agent, self.role)
        check_lone_task(task)
        if acls := self.master.settings.acls:
            authorize_tasks(acls, self.framework.info, [task])
        spec = None
        if task.executor:
            spec = task_executor(self.framework.id, self.role, task.executor)
            task.executor = spec.encoded
            is_new = self._make_room(spec, [claim], "task and its executor")
        else:
            is_new = True
            self._check_room(claim.resources, "task and its executor")
        self._add(task, claim, spec)
        message = views.RunTaskMessage(
            framework=self.framework.encoded_info,
            pid=self.framework.pid,
            task=task.SerializeToString(),
            resource_version_uuids=self._resource_versions(),
            launch_executor=is_new,
        )
        self.master.mailer.send(self.agent.pid, _RUN_TASK, message.SerializeToString())

    def _launch_group(self, group: views.Offer.Operation.LaunchGroup, tasks: list[views.TaskInfo]) -> None:
        spec = group_executor(self.framework.id, self.role, group.executor)
        claims = [self._check_member(task, spec) for task in tasks]
        if acls := self.master.settings.acls:
            authorize_tasks(acls, self.framework.info, tasks)
        if len({task.task_id for task in tasks}) < len(tasks):
            raise InvalidError("Two tasks of the group have the same ID")
        if len({shares_cgroups(container) for container in self._containers(spec, tasks)}) > 1:
            raise InvalidError("The value of 'share_cgroups' must be the same for all tasks under a single executor")
        is_new = self._make_room(spec, claims, "task group and its executor")
        for task, claim in zip(tasks, claims, strict=True):
            self._add(task, claim, spec)
        message = views.RunTaskGroupMessage(
            framework=self.framework.encoded_info,
            executor=spec.encoded,
            task_group=group.task_group,
            resource_version_uuids=self._resource_versions(),
            launch_executor=is_new,
        )
        self.master.mailer.send(self.agent.pid, _RUN_TASK_GROUP, message.SerializeToString())

    def _check_member(self, task: views.TaskInfo, spec: ExecutorSpec) -> Claim:
        try:
            claim = check_task(task, self.framework, self.agent, self.role)
            check_grouped_task(task)
            if task.executor and not group_executor(self.framework.id, self.role, task.executor).same_as(spec):
                raise InvalidError(f"Its `ExecutorInfo` is different from executor '{ids.text(spec.id)}'")
        except InvalidError as error:
            raise InvalidError(f"Task '{ids.text(task.task_id)}' is invalid: {error}") from None
        task.executor = spec.encoded
        return claim

    def _containers(self, spec: ExecutorSpec, tasks: list[views.TaskInfo]) -> Iterable[bytes]:
        """Of the new tasks, and of one that the executor has already: those all agree."""
        yield from (task.container for task in tasks)
        if self.agent.executor(self.framework.id, spec.id):
            for running in self.agent.tasks.values():
                if running.framework is self.framework and running.executor_id == spec.id:
                    yield views.Task.FromString(running.listing.encoded).container
                    return

    def _make_room(self, spec: ExecutorSpec, claims: Sequence[Claim], what: str) -> bool:
        """See that the tasks fit with their executor, and add that if it is new. Returns whether it is."""
        running = self.agent.executor(self.framework.id, spec.id)
        if running and not running.spec.same_as(spec):
            raise InvalidError(
                f"ExecutorInfo is not compatible with existing ExecutorInfo with same ExecutorID '{ids.text(spec.id)}'"
                "; send it unchanged, or choose another ID"
            )
        total = check_together([spec.claim.resources, *(claim.resources for claim in claims)])
        self._check_room(total - spec.claim.resources if running else total, what)
        if not running:
            executor = Executor(spec, self.framework, self.agent)
            executor.holding = self.acceptance.take(spec.claim.spelled_as(self.acceptance.remaining), executor)
            add_executor(self.master, executor)
        return not running

    def _check_room(self, wanted: Resources, what: str) -> None:
        available = self.acceptance.remaining
        if wanted not in available and _one_copy_each(wanted) not in available:
            raise InvalidError(f"Total resources {wanted} required by {what} is more than available {available}")

    def _add(self, info: views.TaskInfo, claim: Claim, spec: ExecutorSpec | None) -> None:
        task_id, executor_id, user = info.task_id, spec.id if spec else b"", info.command.user or (spec and spec.user)
        record = views.Task(
            name=info.name,
            task_id=task_id,
            framework_id=self.framework.id,
            executor_id=executor_id or None,
            agent_id=self.agent.id,
            state=pb.TASK_STAGING,
            resources=claim.encoded,
            labels=info.labels or None,
            discovery=info.discovery or None,
            container=shown_containers[info.container] or None,
            user=user,
            health_check=shown_health_checks[info.health_check] or None,
            kill_policy=info.kill_policy or None,
            limits=info.limits or None,
        )
        listing = Listing(record.SerializeToString(), user_named[user or b""])
        task = Task(task_id, self.framework, self.agent, executor_id, listing, pb.TASK_STAGING, history=b"")
        task.accepted_at = self.master.clock.monotonic()
        task.holding = self.acceptance.take(claim.spelled_as(self.acceptance.remaining), task)
        add_task(self.master, task)

    def _resource_versions(self) -> list[bytes]:
        return [self.agent.resource_version] if self.agent.resource_version else []


def fail_tasks(
    master: Master,
    framework: Framework,
    tasks: Iterable[views.TaskInfo],
    reason: Reason,
    message: str,
    state: TaskState = pb.TASK_ERROR,
) -> None:
    for task in tasks:
        refuse_task(master, framework, state, reason, message, task)


def _check_no_id(operation: views.Offer.Operation) -> None:
    if operation.id:
        raise InvalidError("The `id` field cannot be set on LAUNCH or LAUNCH_GROUP operations")


def _one_copy_each(wanted: Resources) -> Resources:
    """Any number of tasks may use a shared volume that was offered once."""
    return Resources.of((kind, kind.unit if kind.shared else amount) for kind, amount in wanted.items())
