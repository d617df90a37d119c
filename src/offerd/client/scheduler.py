"""A framework that runs jobs."""

import asyncio
import getpass
import logging
import os
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from typing import Self

from offerd.client.http import Http
from offerd.client.job import Job
from offerd.client.matcher import Matcher
from offerd.client.operator import Operator
from offerd.client.racing import race
from offerd.client.request import Request
from offerd.client.subscription import FrameworkError, Subscription
from offerd.client.tasks import Command, Slot
from offerd.model.errors import InvalidError, OfferdError
from offerd.model.roles import DEFAULT_ROLE, validate_role
from offerd.model.states import PARTITION_AWARE_STATES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

log = logging.getLogger(__name__)

RECONCILE_SECONDS = 5.0
_Capability = pb.FrameworkInfo.Capability
_CAPABILITIES = frozenset({"MULTI_ROLE", "PARTITION_AWARE", "RESERVATION_REFINEMENT"})


class Scheduler:
    """Subscribed inside `async with`. Leaving the block ends the framework, and kills what still runs.

    If the connection breaks, tasks run on for `failover_timeout` seconds while the scheduler reconnects. If the master
    is away, it tries for `patience` seconds. Only with the capability `GPU_RESOURCES` are agents with GPUs offered.
    With `checkpoint`, tasks outlive a restart of their agent.
    """

    def __init__(
        self,
        master: str,
        name: str,
        *,
        role: str = DEFAULT_ROLE,
        user: str | None = None,
        capabilities: Collection[str] = (),
        checkpoint: bool = True,
        failover_timeout: float = 60,
        patience: float = 600,
    ) -> None:
        self.master, self.role = master, validate_role(role)
        self._capabilities = _CAPABILITIES.union(capabilities)
        self._info = pb.FrameworkInfo(
            name=name,
            user=user or _own_user(),
            roles=[role],
            checkpoint=checkpoint,
            failover_timeout=failover_timeout,
            capabilities=[_Capability(type=_Capability.Type.Value(name)) for name in sorted(self._capabilities)],
        )
        self._patience = patience
        self._jobs: dict[str, Job] = {}
        self._unconfirmed: set[str] = set()  # Tasks that were live when the connection broke, and not heard of since.
        self._abandoned: set[str] = set()  # Tasks that were reported ended while their agent was unreachable.
        self._subscribed = asyncio.Event()
        self._failure: Exception | None = None

    @property
    def framework_id(self) -> str:
        return self._info.id.value

    @property
    def connected(self) -> bool:
        return self._subscription.connected

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self.operator = await stack.enter_async_context(Operator(self.master))
            self.on_offerd = await self.operator.is_offerd()
            self.login = self.operator.login
            if self.login.config.principal:
                self._info.principal = self.login.config.principal
            http = await stack.enter_async_context(Http("master", self.login))
            self._subscription = Subscription(http, self.operator.leader, self._info, self._receive, self._lost)
            self._matcher = Matcher(self._subscription, self._jobs, master_takes_requests=self.on_offerd)
            stack.push_async_callback(self._stop, asyncio.create_task(self._run()))
            await self._subscribed.wait()
            if self._failure:
                raise self._failure
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit.aclose()

    def submit(self, request: Request, command: Command | Callable[[Slot], Command], *, retries: int = 0) -> Job:
        """Run the command in each of the request's tasks. A function makes each task's command from its place."""
        if self._failure:
            raise self._failure
        if request.gpus and "GPU_RESOURCES" not in self._capabilities:
            raise InvalidError("A scheduler that asks for GPUs needs capabilities=['GPU_RESOURCES'].")
        job = Job(request, command, retries)
        self._jobs[job.id] = job
        self._matcher.ask()
        return job

    def kill(self, job: Job) -> None:
        """Kill the job's tasks, and start no more. Its updates go on until they have ended."""
        if job.id in self._jobs and not job.killed:
            job.killed = True
            self._matcher.ask()
            self._kill_tasks(job.live)
            self._retire_if_done(job)

    async def _run(self) -> None:
        try:
            await race(self._subscription.run(self._patience), self._keep_reconciling())
        except Exception as error:  # Also what a job's own function raised: its reader must not wait for ever.
            self._fail(error)

    async def _stop(self, running: asyncio.Task[None]) -> None:
        try:
            await self._subscription.tear_down()
        finally:
            running.cancel()
            self._fail(FrameworkError(f"Framework {self._info.name!r} has been closed."))
            await asyncio.wait([running])

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._subscribed.set()
        self._matcher.reset()
        while self._jobs:
            self._jobs.popitem()[1].close(error)

    def _lost(self, error: OfferdError) -> None:
        log.warning("%s Reconnecting.", error)

    def _receive(self, event: Event) -> None:
        match event.type:
            case Event.SUBSCRIBED:
                self._resume()
            case Event.OFFERS:
                self._matcher.offered(event.offers.offers)
            case Event.RESCIND:
                self._matcher.rescinded(event.rescind.offer_id.value)
            case Event.UPDATE:
                self._update(event.update.status)

    def _resume(self) -> None:
        self._subscribed.set()
        self._unconfirmed = {task_id for job in self._jobs.values() for task_id in job.live}
        self._reconcile()
        self._matcher.reset()
        self._matcher.ask()

    def _update(self, status: pb.TaskStatus) -> None:
        task_id = status.task_id.value
        if status.uuid:
            acknowledge = Call.Acknowledge(agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid)
            self._subscription.send(Call(type=Call.ACKNOWLEDGE, acknowledge=acknowledge))
        elif status.state == pb.TASK_FAILED and status.reason == pb.TaskStatus.REASON_RECONCILIATION:
            return  # The agent will send its own update again, and only that has the exit code.
        job = self._jobs.get(task_id.partition(".")[0])
        was_unconfirmed = task_id in self._unconfirmed
        self._unconfirmed.discard(task_id)
        if job and task_id in job.live:
            self._record(job, status)
            if was_unconfirmed and job.killed and task_id in job.live:
                self._kill_tasks([task_id])  # The first KILL may have been lost with the connection.
        elif status.state in TERMINAL_TASK_STATES:
            self._abandoned.discard(task_id)
        elif task_id in self._abandoned and status.state not in PARTITION_AWARE_STATES:
            self._kill_tasks([task_id])

    def _record(self, job: Job, status: pb.TaskStatus) -> None:
        waiting, task = job.waiting, job.record(status)
        if job.waiting > waiting:
            self._matcher.ask()
        if task and task.ended:
            if status.state not in TERMINAL_TASK_STATES:
                self._abandoned.add(task.id)
            self._retire_if_done(job)
            if job.request.gang and task.exit_code is None:
                self.kill(job)  # The others would wait for a peer that never came, or has vanished.

    def _retire_if_done(self, job: Job) -> None:
        if job.done:
            del self._jobs[job.id]
            job.close()

    def _kill_tasks(self, task_ids: Collection[str]) -> None:
        for task_id in task_ids:
            self._subscription.send(Call(type=Call.KILL, kill=Call.Kill(task_id=pb.TaskID(value=task_id))))

    async def _keep_reconciling(self) -> None:
        """A new master says nothing of tasks whose agents have yet to return."""
        while True:
            await asyncio.sleep(RECONCILE_SECONDS)
            self._reconcile()

    def _reconcile(self) -> None:
        if not self._unconfirmed:
            return
        tasks = [
            Call.Reconcile.Task(task_id=pb.TaskID(value=task.id), agent_id=pb.AgentID(value=task.slot.agent.id))
            for job in self._jobs.values()
            for task in job.live.values()
            if task.id in self._unconfirmed
        ]
        self._subscription.send(Call(type=Call.RECONCILE, reconcile=Call.Reconcile(tasks=tasks)))


def _own_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a container, the user may have no name.
        return str(os.getuid())
