"""A framework's scheduler."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

from offerd.client.connection.call_limits import check_call
from offerd.client.connection.config import default_master, own_account
from offerd.client.jobs.command import Command
from offerd.client.jobs.job import Job, TrackedJob
from offerd.client.jobs.request import Request
from offerd.client.jobs.requested_job import CommandSource, RequestedJob
from offerd.client.jobs.task import Task
from offerd.client.operator.operator import Operator
from offerd.client.racing import race
from offerd.client.sandbox import Sandboxes
from offerd.client.scheduler.events import Downtime, EventQueue, Failure, InverseOffer, Message, SchedulerEvent
from offerd.client.scheduler.offer_loops import MatcherWithLoops
from offerd.client.scheduler.offers import Offer
from offerd.client.scheduler.operations import OperationTracker
from offerd.client.scheduler.recovery import find_tasks, forget_id, read_id, write_id
from offerd.client.scheduler.subscription import FrameworkError, Subscription
from offerd.client.scheduler.tracker import TaskTracker
from offerd.client.scheduler.uploads import UploadKeeper
from offerd.model.errors import ConflictError, InvalidError, OfferdError, UnavailableError, UnsupportedError
from offerd.model.roles import DEFAULT_ROLE, validate_role
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

log = logging.getLogger(__name__)

RECONCILE_SECONDS = 5.0
LONGEST_SEARCH_PAUSE_SECONDS = 600.0
FAILOVER_SECONDS, KEPT_FAILOVER_SECONDS = 60.0, 7 * 24 * 3600.0
# How long leaving the block waits for the master: if only the framework is left to end, and if tasks depend on it.
LEAVE_SECONDS, LONG_LEAVE_SECONDS = 5.0, 15.0
_Capability = pb.FrameworkInfo.Capability
_CAPABILITIES = frozenset({"MULTI_ROLE", "PARTITION_AWARE", "RESERVATION_REFINEMENT"})


class Scheduler:
    """A framework, subscribed inside `async with`. Leaving the block ends it and kills its tasks, unless `keep_tasks`.

    `master` defaults to the command line's, and `name` to the program's. `role` may be a list of roles, and
    defaults to the first role of the user who is logged in, or else to `*`.

    With `id_file` or `framework_id`, the scheduler takes the place of an earlier one, and `keep_tasks` is the default.
    Tasks run on without a scheduler for `failover_timeout` seconds: a minute by default, or a week with `keep_tasks`.
    If the master is away, the scheduler tries for `patience` seconds. With `checkpoint`, tasks outlive a restart of
    their agent. Agents with GPUs are offered only with the capability `GPU_RESOURCES`.
    """

    def __init__(
        self,
        master: str | None = None,
        name: str | None = None,
        *,
        role: str | Sequence[str] | None = None,
        user: str | None = None,
        capabilities: Collection[str] = (),
        labels: Mapping[str, str] | None = None,
        checkpoint: bool = True,
        id_file: str | os.PathLike[str] | None = None,
        framework_id: str | None = None,
        keep_tasks: bool | None = None,
        failover_timeout: float | None = None,
        patience: float = 600,
    ) -> None:
        self.master = master or default_master()
        self._has_default_role, role = role is None, DEFAULT_ROLE if role is None else role
        self.roles = tuple(map(validate_role, [role] if isinstance(role, str) else dict.fromkeys(role)))
        if not self.roles:
            raise InvalidError("A scheduler needs a role. Leave `role` out to have the default one.")
        self.role = self.roles[0]
        self._capabilities = _CAPABILITIES.union(capabilities)
        if unknown := self._capabilities.difference(known := _Capability.Type.keys()[1:]):
            raise InvalidError(f"{min(unknown)!r} is not a capability. Give a list of some of {', '.join(known)}.")
        self._id_file = None if id_file is None else Path(id_file)
        self._keep_tasks = bool(id_file or framework_id) if keep_tasks is None else keep_tasks
        usual_timeout = KEPT_FAILOVER_SECONDS if self._keep_tasks else FAILOVER_SECONDS
        self._info = pb.FrameworkInfo(
            name=name or Path(sys.argv[0]).stem.lstrip("-") or "python",
            id=pb.FrameworkID(value=framework_id) if framework_id else None,
            user=user or own_account(),
            roles=self.roles,
            checkpoint=checkpoint,
            failover_timeout=usual_timeout if failover_timeout is None else failover_timeout,
            capabilities=[_Capability(type=_Capability.Type.Value(name)) for name in sorted(self._capabilities)],
        )
        for key, value in (labels or {}).items():
            self._info.labels.labels.add(key=key, value=value)
        self._patience = patience
        self._events = EventQueue()
        self._subscribed = asyncio.Event()
        self._failure: Exception | None = None
        self._exit: contextlib.AsyncExitStack | None = None
        self._has_predecessor = self._is_leaving = self._is_closed = self._has_left = False
        self._live_at_failure = 0  # How many tasks were live when the scheduler failed.

    @property
    def framework_id(self) -> str:
        return self._info.id.value

    @property
    def connected(self) -> bool:
        return self._exit is not None and self._subscription.connected

    @property
    def is_uploading(self) -> bool:
        """Whether a job waits until its upload has been sent."""
        return self._exit is not None and self._uploads.is_sending

    @property
    def jobs(self) -> Mapping[str, Job]:
        """The jobs that have not ended, by name or ID, with those of an earlier scheduler."""
        return self._tracker.jobs if self._exit else {}

    @property
    def tasks(self) -> list[Task]:
        """All tasks that have been launched and have not ended."""
        return [task for job in self.jobs.values() for task in job.live.values()]

    async def __aenter__(self) -> Self:
        if self._exit or self._failure:
            raise ConflictError("A scheduler can be entered only once. Make another.")
        async with contextlib.AsyncExitStack() as stack:
            self.operator = await stack.enter_async_context(Operator(self.master))
            self.on_offerd = await self.operator.is_offerd()
            self.login = self.operator.login
            if self.login.config.principal:
                self._info.principal = self.login.config.principal
                if self._has_default_role:
                    await self._take_default_role()
            self._sandboxes = await stack.enter_async_context(Sandboxes(self.operator))
            http = self.operator.http  # Its open connection spares the master a TLS handshake.
            self._subscription = Subscription(
                http, self.operator.leader, self._info, self._receive, self._lost, self.on_offerd, self._refused
            )
            self._uploads = UploadKeeper(self.operator, self._upload_failed)
            self._tracker = TaskTracker(self._subscription, self._events.put, self._uploads.keep)
            self._operations = OperationTracker(self._subscription, self._events.put)
            self._matcher = MatcherWithLoops(self._subscription, self._tracker, self._operations, self.on_offerd)
            await self._recover_predecessor()
            stack.push_async_callback(self._stop, asyncio.create_task(self._run()))
            await self._subscribed.wait()
            if self._failure:
                raise self._failure
            if self._id_file and not self._has_predecessor:
                write_id(self._id_file, self.framework_id)
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._exit:
            await self._exit.aclose()

    def submit(
        self,
        request: Request,
        command: CommandSource,
        *,
        name: str | None = None,
        retries: int = 0,
        keep_alive: bool = False,
    ) -> Job:
        """Run the command in each of the request's tasks. A function makes each task's command from its `Slot`.

        A task that fails is tried `retries` more times. With `keep_alive`, a task that ends in any way is replaced.
        A job with a `name` takes over the tasks that an earlier scheduler of the framework ran under that name.
        """
        self._check_open()
        if not isinstance(request, Request):
            raise InvalidError("The request comes first, as in submit(Request(cpus=1), Command(['echo', 'hello'])).")
        if request.gpus and "GPU_RESOURCES" not in self._capabilities:
            raise InvalidError("A scheduler that asks for GPUs needs capabilities=['GPU_RESOURCES'].")
        role = self._own_role(request.role or self.role)
        job = RequestedJob(request, role, command, name, retries, keep_alive, self._matcher.recount)
        self._tracker.take_over(job)
        if isinstance(command, Command) and command.uploads:  # No resources are held while these are sent.
            job.uploads.update(command.uploads.values())
            self._uploads.keep(job, partial(self._matcher.recount, job))
        else:
            self._matcher.recount(job)
        return job

    async def offers(self, role: str | None = None, *, refuse_seconds: float = 5) -> AsyncIterator[Offer]:
        """Yield the offers to one role, or to all. An offer that is not used is declined for `refuse_seconds`."""
        self._check_open()
        roles = [self._own_role(role)] if role else self.roles
        async with contextlib.aclosing(self._matcher.read(roles, refuse_seconds)) as offers:
            async for offer in offers:
                yield offer
        self._raise_if_failed()

    async def events(self) -> AsyncIterator[SchedulerEvent]:
        """Yield each change of any task, and all other events. While no loop reads them, the last 1,000 are kept."""
        self._check_entered()
        async with contextlib.aclosing(self._events.read()) as events:
            async for event in events:
                yield event
        self._raise_if_failed()

    def kill(self, target: Job | Task) -> None:
        """Kill a task, or a job's tasks and start no more. Updates go on until they have ended."""
        self._check_entered()
        self._matcher.flush()
        if isinstance(target, Task):
            self._tracker.kill_task(target.id)
        elif self._tracker.jobs.get(target.id) is target:
            self._tracker.kill_job(target.id)

    async def read(self, task: Task, name: str = "stdout") -> bytes:
        """A file in the task's sandbox, as it is now."""
        self._check_entered()
        return await self._sandboxes.read(task, name)

    def send(self, to: Task | Message, data: bytes) -> None:
        """Send a message to a custom executor. As in Mesos, it is sent once and may be lost."""
        self.send_raw(Call(type=Call.MESSAGE, message=Call.Message(**_address(to), data=data)))

    def shut_down_executor(self, of: Task | Message) -> None:
        self.send_raw(Call(type=Call.SHUTDOWN, shutdown=Call.Shutdown(**_address(of))))

    def send_raw(self, call: Call) -> None:
        """Send any call, as a protobuf message. The call is dropped if the master is away."""
        self._check_open()
        call.framework_id.CopyFrom(self._info.id)
        check_call(call, f"The call {Call.Type.Name(call.type)}")
        self._matcher.flush()
        self._subscription.send(call)

    async def tear_down(self) -> None:
        """End the framework and its tasks now, and forget its ID. Reservations and volumes stay."""
        self._check_open()
        self._keep_tasks = False
        await self.__aexit__()
        if not self._has_left:
            raise UnavailableError(f"The master is away, so framework {self.framework_id} has not been ended.")

    def _check_entered(self) -> None:
        if not self._exit:
            raise ConflictError("The scheduler is not subscribed. Use it inside `async with`.")

    def _check_open(self) -> None:
        self._check_entered()
        if self._failure:
            raise self._failure

    def _raise_if_failed(self) -> None:
        if self._failure and not self._is_closed:
            raise self._failure

    async def _take_default_role(self) -> None:
        with contextlib.suppress(UnsupportedError):  # A master of Mesos, or of offerd 0.1, has no users.
            self.role = (await self.operator.whoami()).default_role
            self._info.roles[:] = self.roles = (self.role,)

    def _own_role(self, role: str) -> str:
        if role not in self.roles:
            raise InvalidError(f"The scheduler has no role {role!r}. Add it to Scheduler(role={list(self.roles)}).")
        return role

    async def _recover_predecessor(self) -> None:
        """Find an earlier scheduler's tasks before subscribing, so that no update is about an unknown task."""
        if self._id_file and not self.framework_id and (stored := read_id(self._id_file)):
            self._info.id.value = stored
        if self.framework_id:
            self._has_predecessor = True
            for job_id, task in await find_tasks(self.operator, self.framework_id):
                self._tracker.recover(job_id, task)

    async def _run(self) -> None:
        try:
            chores = self._keep_reconciling(), self._keep_asking_for_earlier_tasks(), self._uploads.run()
            await race(self._stay_subscribed(), *chores)
        except Exception as error:  # Even after a bug, readers must not wait for ever.
            self._fail(error)

    async def _stay_subscribed(self) -> None:
        try:
            await self._subscription.run(self._patience)
        except FrameworkError as error:
            if self._subscribed.is_set() or not self._id_file or not error.is_removed:
                raise
            log.warning("Framework %s has ended, with its tasks. Starting a new one.", self.framework_id)
            self._info.ClearField("id")
            self._has_predecessor = False
            await self._subscription.run(self._patience)

    async def _stop(self, running: asyncio.Task[None]) -> None:
        self._is_leaving, self._is_closed = True, not self._failure
        # A framework whose ID nobody has learned could never be taken up again.
        tear_down = not (self._keep_tasks and (self._exit or self._has_predecessor))
        self._matcher.flush()
        to_kill = self._live_at_failure + len(self.tasks) if tear_down else self._tracker.being_killed
        if to_kill and running.done() and not isinstance(self._failure, FrameworkError | UnavailableError):
            running = asyncio.create_task(self._run())  # The master refused some call, and may take a teardown.
        leaving = asyncio.create_task(self._subscription.leave(tear_down))
        try:
            if to_kill or self._subscription.connected or (self._exit and tear_down):
                seconds = LONG_LEAVE_SECONDS if to_kill or not tear_down else LEAVE_SECONDS
                await asyncio.wait([leaving, running], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._finish_leaving(leaving.done(), tear_down, to_kill)
            leaving.cancel()
            running.cancel()
            self._fail(FrameworkError(f"The scheduler of framework {self._info.name!r} has been closed."))
            await asyncio.wait([leaving, running])

    def _finish_leaving(self, was_delivered: bool, tear_down: bool, to_kill: int) -> None:
        """Remove the ID file if the framework has ended, and warn of kills that did not reach the master."""
        ending = self._failure if isinstance(self._failure, FrameworkError) else None
        self._has_left = was_delivered or bool(ending and ending.is_removed)
        if self._has_left and tear_down and self._id_file and self._exit:
            forget_id(self._id_file, self.framework_id)
        if to_kill and not (was_delivered or ending):
            log.warning(
                "The master is away, so tasks that were to be killed may still be running: %d. "
                "'offerd teardown %s' ends the framework before its failover timeout does.",
                to_kill,
                self.framework_id,
            )

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._subscribed.set()
        self._matcher.close()
        self._live_at_failure += len(self.tasks)
        self._tracker.fail(error)
        self._events.close()

    def _lost(self, error: OfferdError) -> None:
        if not self._is_leaving:
            log.warning("%s. Reconnecting.", str(error).rstrip("."))
        self._matcher.reset()

    def _refused(self, error: OfferdError, _: Call) -> bool:
        return self._matcher.refused(error)

    def _upload_failed(self, job: TrackedJob, error: OfferdError) -> None:
        """Tasks that run have their copies. Those that were launched ahead of their upload fail on their agents."""
        if isinstance(job, RequestedJob) and self._tracker.jobs.get(job.id) is job:
            self._tracker.refuse(job, error)
        else:
            log.warning("The upload of job %s failed. %s", job.id, error)

    def _receive(self, event: Event) -> None:
        match event.type:
            case Event.UPDATE:
                self._matcher.updated(event.update.status)
                self._tracker.update(event.update.status)
            case Event.OFFERS:
                self._matcher.offered(event.offers.offers)
            case Event.RESCIND:
                self._matcher.rescinded(event.rescind.offer_id.value)
            case Event.SUBSCRIBED:
                self._subscribed.set()
                self._tracker.resume()
                self._operations.resume()
                self._uploads.renew_soon()
                self._matcher.reset()
            case Event.MESSAGE:
                message = event.message
                self._events.put(Message(message.agent_id.value, message.executor_id.value, message.data))
            case Event.FAILURE:
                self._events.put(Failure(event.failure.agent_id.value, event.failure.executor_id.value or None))
            case Event.UPDATE_OPERATION_STATUS:
                self._operations.update(event.update_operation_status.status)
            case Event.INVERSE_OFFERS:
                for it in event.inverse_offers.inverse_offers:
                    downtime = Downtime.of(it.unavailability)
                    self._events.put(InverseOffer(it.agent_id.value, downtime, it.id.value, self._subscription.send))

    async def _keep_reconciling(self) -> NoReturn:
        """Repeat reconciliation, since a new master says nothing of tasks whose agents have yet to return."""
        while True:
            await asyncio.sleep(RECONCILE_SECONDS)
            self._tracker.reconcile()
            self._operations.reconcile()
            self._matcher.rotate_queues()
            if self._tracker.unknown_tasks and self._has_predecessor:
                with contextlib.suppress(OfferdError):  # The tasks stay unknown, so the next round tries again.
                    await self._recover_unknown_tasks()

    async def _keep_asking_for_earlier_tasks(self) -> NoReturn:
        """Tasks of an earlier scheduler turn up later if their agent was away when this one began."""
        pause = RECONCILE_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_SEARCH_PAUSE_SECONDS)
            if self._has_predecessor:
                self._subscription.send(Call(type=Call.RECONCILE, reconcile=Call.Reconcile()))

    async def _recover_unknown_tasks(self) -> None:
        sought = set(self._tracker.unknown_tasks)
        for job_id, task in await find_tasks(self.operator, self.framework_id):
            if task.id in self._tracker.unknown_tasks:
                self._tracker.recover(job_id, task)
        self._tracker.unknown_tasks -= sought


def _address(of: Task | Message) -> dict[str, Any]:
    if not of.executor_id:
        raise InvalidError("This task has no executor. Launch it with Command(..., executor=True).")
    agent_id = of.agent.id if isinstance(of, Task) else of.agent_id
    return {"agent_id": pb.AgentID(value=agent_id), "executor_id": pb.ExecutorID(value=of.executor_id)}
