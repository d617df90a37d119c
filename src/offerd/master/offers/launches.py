"""The LAUNCH and LAUNCH_GROUP operations of one ACCEPT."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from offerd.master.state.master import Master
from offerd.master.state.records import Claim, Executor, ExecutorSpec, Framework, Task, TaskListing, interned_users
from offerd.master.tasks.accounting import add_executor, add_task, refuse_task
from offerd.master.tasks.size_limits import check_room_in_report
from offerd.master.tasks.time_limits import lower_time_limit, time_limit_of, watch_time_limit
from offerd.master.validation.authorization import authorize_task, may_run_as_root
from offerd.master.validation.claims import SMALL_BYTES, check_together, large_claim
from offerd.master.validation.executors import group_executors, task_executors
from offerd.master.validation.operations import AcceptContext, InvalidOffersError, shorten_error
from offerd.master.validation.tasks import (
    check_for_older_agent,
    check_grouped_task,
    check_lone_task,
    check_task,
    shares_cgroups,
)
from offerd.model.access.redaction import shown_containers, shown_health_checks
from offerd.model.errors import ForbiddenError, InvalidError, OfferdError
from offerd.model.resources.algebra import Resources, ShortfallError
from offerd.model.slots.series import MAX_SERIES_TASKS, can_pass_on
from offerd.wire import ids
from offerd.wire.cache import BoundedCache
from offerd.wire.framing import field, fields, writer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.steps import Job, Steps, map_in_steps

_RUN_TASK = internal.RunTaskMessage.DESCRIPTOR.full_name
_RUN_TASK_GROUP = internal.RunTaskGroupMessage.DESCRIPTOR.full_name


MAX_GROUP_TASKS = 10_000  # A group's tasks are all added in one step.
MAX_GROUP_EXECUTOR_BYTES = 32 << 20  # The agent is sent a copy of the executor in each task.

_Status = pb.TaskStatus
_NAME, _STAGING = pb.Task.NAME_FIELD_NUMBER, views.Task(state=pb.TASK_STAGING).SerializeToString()
_task_details = writer(
    pb.Task,
    *("task_id", "framework_id", "executor_id", "agent_id", "labels", "discovery", "container", "user"),
    *("health_check", "kill_policy", "max_completion_time"),
)
_run_task = writer(internal.RunTaskMessage, "framework", "task", "resource_version_uuids")


@dataclass(slots=True)
class Launcher(AcceptContext):
    """Carries out the launches of one ACCEPT."""

    _listing_by_executor: dict[bytes, TaskListing] | None = None  # One task of each executor.
    _last: tuple[Task, Claim] | None = None  # The task that was launched last.

    def launch(self, operation: views.Offer.Operation) -> Job:
        """Each task of a LAUNCH is launched or refused on its own."""
        operation_id = operation.id
        for task in operation.launch.task_infos:
            try:
                _check_no_id(operation_id)
                asked = task.resources[:]
                claim = (yield from large_claim(self.role, asked)) if sum(map(len, asked)) > SMALL_BYTES else None
                self._launch_task(task, check_task(task, self, asked, claim))
            except OfferdError as error:
                yield from self._fail([task], error)
            else:
                yield None

    def launch_group(self, operation: views.Offer.Operation) -> Job:
        """All of a group's tasks are launched, or none."""
        group = operation.launch_group
        if tasks := group.task_group.tasks[:]:
            try:
                _check_no_id(operation.id)
                yield from self._launch_group(group, tasks)
            except OfferdError as error:
                yield from self._fail(tasks, error, in_group=True)
        yield None

    def _fail(self, tasks: Iterable[views.TaskInfo], error: OfferdError, in_group: bool = False) -> Job:
        if self.is_cancelled:  # A new scheduler may have launched a task of the same ID meanwhile.
            tasks = (task for task in tasks if task.task_id not in self.framework.tasks)
        return fail_tasks(self.master, self.framework, tasks, error, in_group)

    def _launch_task(self, task: views.TaskInfo, claim: Claim) -> None:
        master, framework, agent = self.master, self.framework, self.agent
        check_lone_task(task)
        authorize_task(master, framework, task)
        spec = None
        if executor := task.executor:
            spec = task_executors[framework.id, self.role, executor]
            task.executor = spec.encoded
        record = self._new_task(task, claim, spec)
        check_room_in_report(agent, framework, len(record.listing.encoded), spec)
        is_new = True
        if task.runs_after:
            self._join_series(record, claim, task.runs_after)
        elif spec:
            is_new = self._make_room(spec, claim.resources, "task and its executor")
        self._add(record, claim, time_limit_of(task))
        as_root = may_run_as_root(master, framework, task) if spec or task.container else False
        message = _run_task(framework.encoded_info, task.SerializeToString(), agent.resource_version)
        master.mailer.send(agent.pid, _RUN_TASK, message + _run_options[framework.pid, is_new, as_root])

    def _join_series(self, task: Task, claim: Claim, runs_after: bytes) -> None:
        """Give the task the allocation of the one before it. If it cannot have that, it may still run elsewhere."""
        earlier, earlier_claim = self._last or (task, claim)
        if earlier.id != runs_after or not earlier.allocation:
            raise InvalidOffersError("`runs_after` does not name a live task that this ACCEPT launched just before it")
        series = earlier.series or [earlier]
        if task.executor_id or earlier.executor_id or not self.agent.offerd_version or len(series) == MAX_SERIES_TASKS:
            raise InvalidOffersError(f"A series has up to {MAX_SERIES_TASKS} commands, and needs `takes_series`")
        if claim.encoded != earlier_claim.encoded or not can_pass_on(claim.resources):
            raise InvalidOffersError("A series needs equal resources, with no ports, GPUs, volumes or revocable ones")
        series.append(task)
        task.series = earlier.series = series
        task.allocation = earlier.allocation

    def _launch_group(self, group: views.Offer.Operation.LaunchGroup, tasks: list[views.TaskInfo]) -> Job:
        self.require_offers()
        spec = group_executors[self.framework.id, self.role, group.executor]
        if len(tasks) > MAX_GROUP_TASKS or len(tasks) * len(spec.encoded) > MAX_GROUP_EXECUTOR_BYTES:
            raise InvalidError(
                f"A task group may have at most {MAX_GROUP_TASKS} tasks, and a copy of its `ExecutorInfo` for each "
                f"task at most {MAX_GROUP_EXECUTOR_BYTES} bytes together; split it"
            )
        if not self.agent.offerd_version:
            check_for_older_agent(b"", spec.encoded, self.agent)
        members, sharing = [], set()
        for task in tasks:
            claim = yield from self._check_member(task, spec)
            members.append((self._new_task(task, claim, spec), claim))
            sharing.add(shares_cgroups(task.container))
            yield None
        yield from map_in_steps(lambda task: authorize_task(self.master, self.framework, task), tasks)
        if len({task.id for task, _ in members}) < len(tasks):
            raise InvalidError("Two tasks of the group have the same ID")
        resources = check_together([claim.resources for _, claim in members])
        yield None
        self.require_offers()
        if len(sharing | self._sharing_under(spec)) > 1:
            raise InvalidError("The value of 'share_cgroups' must be the same for all tasks under a single executor")
        check_room_in_report(self.agent, self.framework, sum(len(task.listing.encoded) for task, _ in members), spec)
        is_new = self._make_room(spec, resources, "task group and its executor")
        for member, task in zip(members, tasks, strict=True):
            self._add(*member, time_limit_of(task))
        message = views.RunTaskGroupMessage(
            framework=self.framework.encoded_info,
            executor=spec.encoded,
            task_group=group.task_group,
            resource_version_uuids=[self.agent.resource_version] if self.agent.resource_version else [],
            launch_executor=is_new,
        )
        self.master.mailer.send(self.agent.pid, _RUN_TASK_GROUP, message.SerializeToString())

    def _check_member(self, task: views.TaskInfo, spec: ExecutorSpec) -> Steps[Claim]:
        try:
            asked = task.resources[:]
            claim = (yield from large_claim(self.role, asked)) if sum(map(len, asked)) > SMALL_BYTES else None
            claim = check_task(task, self, asked, claim)
            check_grouped_task(task)
            if task.executor and not group_executors[self.framework.id, self.role, task.executor].same_as(spec):
                raise InvalidError(f"Its `ExecutorInfo` is different from executor '{ids.text(spec.id)}'")
        except InvalidError as error:
            raise InvalidError(f"Task '{ids.text(task.task_id)}' is invalid: {error}") from None
        task.executor = spec.encoded
        return claim

    def _sharing_under(self, spec: ExecutorSpec) -> set[bool]:
        """The `share_cgroups` of the tasks that the executor has already. They all agree, so one is read."""
        if not self.agent.executor(self.framework.id, spec.id):
            return set()
        if self._listing_by_executor is None:
            own = (task for task in self.agent.tasks.values() if task.framework is self.framework)
            self._listing_by_executor = {task.executor_id: task.listing for task in own}
        listing = self._listing_by_executor.get(spec.id)
        return {shares_cgroups(views.Task.FromString(listing.encoded).container)} if listing else set()

    def _make_room(self, spec: ExecutorSpec, resources: Resources, what: str) -> bool:
        """Check that the tasks fit with their executor, and add the executor if it is new. Returns whether it is."""
        running = self.agent.executor(self.framework.id, spec.id)
        if running and not running.spec.same_as(spec):
            raise InvalidError(
                f"ExecutorInfo is not compatible with existing ExecutorInfo with same ExecutorID '{ids.text(spec.id)}'"
                "; send it unchanged, or choose another ID"
            )
        total = check_together([spec.claim.resources, resources])
        wanted = resources if running else total
        if wanted not in self.acceptance.rest and _one_copy_each(wanted) not in self.acceptance.rest:
            raise self._too_large(wanted, what)
        if not running:
            executor = Executor(spec, self.framework, self.agent)
            executor.allocation = self.acceptance.take(spec.claim.resources, executor)
            add_executor(self.master, executor)
        return not running

    def _too_large(self, wanted: Resources, what: str) -> InvalidError:
        available = self.acceptance.rest
        return InvalidError(f"Total resources {wanted} required by {what} is more than available {available}")

    def _new_task(self, info: views.TaskInfo, claim: Claim, spec: ExecutorSpec | None) -> Task:
        task_id, executor_id = info.task_id, spec.id if spec else b""
        user = info.command.user or (spec and spec.user) or b""
        if self.acceptance.time_limit < inf:
            lower_time_limit(info, self.acceptance.time_limit)
        container, probe = info.container, info.health_check
        details = _task_details(
            task_id,
            self.framework.id,
            executor_id,
            self.agent.id,
            info.labels,
            info.discovery,
            container and shown_containers[container],
            user,
            probe and shown_health_checks[probe],
            info.kill_policy,
            info.max_completion_time,
        )
        encoded = field(_NAME, info.name) + _STAGING + claim.listed + details
        if limits := info.limits:
            encoded += fields(pb.Task.LIMITS_FIELD_NUMBER, limits[:])
        listing = TaskListing(encoded, user and interned_users[user])
        return Task(task_id, self.framework, self.agent, executor_id, listing, pb.TASK_STAGING, status_count=0)

    def _add(self, task: Task, claim: Claim, time_limit: float) -> None:
        try:
            task.allocation = task.allocation or self.acceptance.take(claim.resources, task, time_limit)
        except ShortfallError:
            raise self._too_large(claim.resources, "task and its executor") from None
        if self._listing_by_executor is not None:
            self._listing_by_executor[task.executor_id] = task.listing
        task.accepted_at = self.master.clock.monotonic()
        self._last = task, claim
        add_task(self.master, task)
        if task.executor_id:
            watch_time_limit(self.master, task, time_limit)


def fail_tasks(
    master: Master, framework: Framework, tasks: Iterable[views.TaskInfo], error: OfferdError, in_group: bool = False
) -> Job:
    state, message = pb.TASK_ERROR, shorten_error(error)
    if isinstance(error, InvalidOffersError):
        state, reason = pb.TASK_DROPPED, _Status.REASON_INVALID_OFFERS
        message = f"Task launched with invalid offers: {message}"
    elif isinstance(error, ForbiddenError):
        reason = _Status.REASON_TASK_GROUP_UNAUTHORIZED if in_group else _Status.REASON_TASK_UNAUTHORIZED
    else:
        reason = _Status.REASON_TASK_GROUP_INVALID if in_group else _Status.REASON_TASK_INVALID
    for task in tasks:
        refuse_task(master, framework, state, reason, message, task)
        yield None


def _encode_run_options(options: tuple[str, bool, bool]) -> bytes:
    """Encode the fields of a `RunTaskMessage` that most tasks of a framework have in common."""
    pid, is_new, as_root = options
    return views.RunTaskMessage(pid=pid, launch_executor=is_new, may_run_as_root=as_root or None).SerializeToString()


_run_options = BoundedCache(_encode_run_options, size=lambda options: len(options[0]))


def _check_no_id(operation_id: bytes) -> None:
    if operation_id:
        raise InvalidError("The `id` field cannot be set on LAUNCH or LAUNCH_GROUP operations")


def _one_copy_each(wanted: Resources) -> Resources:
    """Count each shared volume once, since any number of tasks may use a shared volume that was offered once."""
    return Resources.of((kind, kind.unit if kind.shared else amount) for kind, amount in wanted.items())
