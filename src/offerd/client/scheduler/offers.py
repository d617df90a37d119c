"""Offers, for a framework that places its tasks itself."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Self

from offerd.client.connection.call_limits import check_operation
from offerd.client.jobs.command import Command
from offerd.client.jobs.job import Job, TrackedJob
from offerd.client.jobs.placement import Agent, MergedOffer, Place, ports_of, take
from offerd.client.jobs.request import Prefer, quantities_of
from offerd.client.jobs.task import GROUP_SUFFIX, Slot
from offerd.client.scheduler.events import Downtime
from offerd.client.scheduler.tracker import TaskTracker
from offerd.model.errors import ConflictError, InvalidError
from offerd.model.identifiers import validate_id
from offerd.model.resources.algebra import NOTHING, UNIT, Resources, size_of, to_float
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import Kind
from offerd.model.resources.operations import as_reserved, as_volume
from offerd.model.roles import DEFAULT_ROLE
from offerd.wire.proto import mesos_pb2 as pb

Operation = pb.Offer.Operation

_EMPTY: Mapping[str, float] = MappingProxyType({})


class Offer:
    """Everything that one agent offers to one role.

    The offer is answered when its loop moves on or, once something has been launched or reserved, at the next `await`.
    What has not been used by then is given back.
    """

    def __init__(
        self,
        merged: MergedOffer,
        framework: pb.FrameworkInfo,
        tracker: TaskTracker,
        answer: Callable[[MergedOffer, list[Operation], float], None],
        refuse_seconds: float,
    ) -> None:
        self.agent: Agent = merged.agent
        self.role = merged.role
        self._merged, self._framework, self._tracker, self._answer = merged, framework, tracker, answer
        self._refuse_seconds = refuse_seconds
        self._operations: list[Operation] = []
        self._is_answered = False

    def __repr__(self) -> str:
        return f"<Offer of {self.agent.hostname} to {self.role}: {self._merged.free}>"

    @property
    def free(self) -> dict[str, float]:
        """How much of each resource is left to take, volumes aside."""
        return _numbers(self._merged.free.filter(lambda kind: kind.volume_id is None))

    @property
    def volumes(self) -> dict[str, float]:
        """The persistent volumes, with their megabytes."""
        return {kind.volume_id: to_float(kind.unit) for kind in self._merged.free.scalars if kind.volume_id is not None}

    @property
    def executor_ids(self) -> set[str]:
        """The framework's executors that run on this agent."""
        return {it.value for offer in self._merged.offers for it in offer.executor_ids}

    @property
    def downtime(self) -> Downtime | None:
        """The agent's next maintenance."""
        offer = self._merged.offers[-1]
        return Downtime.of(offer.unavailability) if offer.HasField("unavailability") else None

    @property
    def raw(self) -> list[pb.Offer]:
        """The protobuf messages that were merged."""
        return self._merged.offers

    def take(
        self,
        *,
        cpus: float = 0,
        mem: float | str = 0,
        disk: float | str = 0,
        gpus: int = 0,
        ports: int = 0,
        resources: Mapping[str, float] = _EMPTY,
        prefer: Prefer | str = Prefer.RESERVED,
        labels: Mapping[str, str] | None = None,
        volume: str | None = None,
    ) -> "Portion | None":
        """Take these amounts out of the offer, or return None. With `labels`, take only reservations that have them."""
        quantities, free = quantities_of(cpus, gpus, mem, disk, ports, resources), self._merged.free
        if not quantities and volume is None:
            raise InvalidError("Say what to take, such as cpus=1, mem=128.")
        source = free.filter(lambda kind: _has_labels(kind, labels)) if labels else free
        if (taken := take(source, quantities, Prefer(prefer))) is None:
            return None
        if volume is not None:
            if not (disks := free.filter(lambda kind: kind.volume_id == volume)):
                return None
            taken += disks
        self._merged.free -= taken
        return Portion(self, taken)

    def launch_group(
        self, tasks: Sequence[tuple["Portion", Command]], executor: "Portion", *, name: str | None = None
    ) -> Job:
        """Launch tasks that start together. If one fails, the rest are killed. Their executor needs a portion too."""
        if not tasks or any(command.executor for _, command in tasks):
            raise InvalidError("A task group is a list of (portion, command) pairs, with no custom executor.")
        job, infos = self._describe(tasks, name, executor)
        info = pb.ExecutorInfo(
            type=pb.ExecutorInfo.DEFAULT,
            executor_id=pb.ExecutorID(value=f"{job.id}.{os.urandom(4).hex()}{GROUP_SUFFIX}"),
            framework_id=self._framework.id,
            resources=to_messages(executor._resources, self.role),
        )
        group = Operation.LaunchGroup(executor=info, task_group=pb.TaskGroupInfo(tasks=infos))
        self.add_raw(Operation(type=Operation.LAUNCH_GROUP, launch_group=group))
        return self._start(job, infos, [portion for portion, _ in tasks], info.executor_id.value)

    def add_raw(self, operation: Operation) -> None:
        """Send this protobuf message with the answer. `take` does not know what it uses."""
        if self._is_answered:
            raise ConflictError(
                f"The offer of {self.agent.hostname} has been answered. "
                "Use an offer inside its loop, and await nothing between its first launch or reservation and its last."
            )
        check_operation(operation, f"The operation {Operation.Type.Name(operation.type)}")
        if not self._operations:
            asyncio.get_running_loop().call_soon(self.answer)
        self._operations.append(operation)

    def answer(self, refuse_seconds: float | None = None) -> None:
        """Answer now. What is given back is not offered to this framework again for `refuse_seconds`."""
        if not self._is_answered:
            self._is_answered, self._merged.free = True, NOTHING
            usual = 0 if self._operations else self._refuse_seconds
            self._answer(self._merged, self._operations, usual if refuse_seconds is None else refuse_seconds)

    def _describe(
        self, tasks: Sequence[tuple["Portion", Command]], name: str | None, *others: "Portion"
    ) -> tuple[TrackedJob, list[pb.TaskInfo]]:
        self._tracker.check_name(name)
        job = TrackedJob(name)
        for portion in [*(portion for portion, _ in tasks), *others]:
            if not isinstance(portion, Portion) or portion._offer is not self:
                raise InvalidError(f"{portion!r} is not a portion of this offer. `take` gives None if it is too small.")
            portion._use_up()
        variables = {"OFFERD_TASK_COUNT": str(len(tasks))}
        return job, [
            job.describe(command, index, Place(self._merged, portion._resources), self._framework, variables)
            for index, (portion, command) in enumerate(tasks)
        ]

    def _start(
        self, job: TrackedJob, infos: list[pb.TaskInfo], portions: list["Portion"], executor_id: str | None = None
    ) -> Job:
        for index, (info, portion) in enumerate(zip(infos, portions, strict=True)):
            job.start(info, Slot(index, self.agent, portion.ports), self._framework.id.value, executor_id)
        self._tracker.add(job, job.live)
        return job


class Portion:
    """Resources out of an offer, for one launch. The methods that change them return the portion, and so chain."""

    def __init__(self, offer: Offer, resources: Resources) -> None:
        self._offer, self._resources = offer, resources
        self._is_used = False

    def __repr__(self) -> str:
        return f"<Portion of {self._offer.agent.hostname}: {self._resources}>"

    @property
    def ports(self) -> tuple[int, ...]:
        return ports_of(self._resources)

    @property
    def reserved(self) -> dict[str, float]:
        """How much of each resource is from reservations."""
        return _numbers(self._resources.filter(lambda kind: kind.reserved))

    @property
    def raw(self) -> list[pb.Resource]:
        return to_messages(self._resources, self._offer.role)

    def launch(self, command: Command, *, name: str | None = None) -> Job:
        """Launch a job of one task. A later scheduler of the framework finds it in its `jobs` under this name."""
        job, infos = self._offer._describe([(self, command)], name)
        self._offer.add_raw(Operation(type=Operation.LAUNCH, launch=Operation.Launch(task_infos=infos)))
        return self._offer._start(job, infos, [self])

    def reserve(self, labels: Mapping[str, str] | None = None) -> Self:
        """Keep these resources for the offer's role until they are unreserved, even after the framework has ended."""
        role = self._offer.role
        if role == DEFAULT_ROLE:
            raise InvalidError("Nothing can be reserved for the role '*'. Give the Scheduler a role.")
        if any(kind.role == role for kind in self._resources.kinds()):
            raise InvalidError(f"Some of {self} is reserved for {role!r} already. Use prefer='unreserved-only'.")
        self._resources = as_reserved(self._resources, role, self._offer._framework.principal, labels)
        return self._apply(Operation(type=Operation.RESERVE, reserve=Operation.Reserve(resources=self.raw)))

    def unreserve(self) -> Self:
        if not all(kind.dynamic and kind.volume_id is None for kind in self._resources.kinds()):
            raise InvalidError(f"Not all of {self} can be unreserved. Take it by its labels, and destroy its volume.")
        operation = Operation(type=Operation.UNRESERVE, unreserve=Operation.Unreserve(resources=self.raw))
        self._resources = self._resources.map_kinds(lambda kind: kind.popped)
        return self._apply(operation)

    def create_volume(self, volume_id: str, path: str) -> Self:
        """Make the portion's reserved disk a persistent volume, which a task finds at `path` in its sandbox."""
        validate_id(volume_id.encode())
        disk = self._resources.filter(lambda kind: kind.name == "disk" and kind.volume_id is None)
        if len(disk.scalars) != 1 or not disk.kinds()[0].reserved:
            raise InvalidError(f"A volume is made of the disk of one reservation, and {self} has no such disk.")
        [(kind, size)] = disk.scalars.items()
        volume = as_volume(kind, size, volume_id, path, self._offer._framework.principal)
        self._resources = self._resources - disk + volume
        create = Operation.Create(volumes=to_messages(volume, self._offer.role))
        return self._apply(Operation(type=Operation.CREATE, create=create))

    def destroy_volume(self) -> Self:
        """Delete the volume with its data. Its disk stays reserved."""
        if not (volume := self._resources.filter(lambda kind: kind.volume_id is not None)):
            raise InvalidError(f"{self} has no volume. Take one with volume='ID'.")
        self._resources = self._resources - volume + volume.map_kinds(lambda kind: kind.without_volume)
        destroy = Operation.Destroy(volumes=to_messages(volume, self._offer.role))
        return self._apply(Operation(type=Operation.DESTROY, destroy=destroy))

    def _apply(self, operation: Operation) -> Self:
        self._check_unused()
        operation.id.value = f"{Operation.Type.Name(operation.type)}.{os.urandom(8).hex()}"
        self._offer.add_raw(operation)
        return self

    def _use_up(self) -> None:
        self._check_unused()
        self._is_used = True

    def _check_unused(self) -> None:
        if self._is_used:
            raise ConflictError(f"{self} has been launched on already. Take another portion from the offer.")


def _numbers(resources: Resources) -> dict[str, float]:
    totals: dict[str, int] = {}
    for kind, amount in resources.items():
        totals[kind.name] = totals.get(kind.name, 0) + (amount if isinstance(amount, int) else UNIT * size_of(amount))
    return {name: to_float(total) for name, total in totals.items()}


def _has_labels(kind: Kind, labels: Mapping[str, str]) -> bool:
    present = {it.key: it.value for last in kind.message().reservations[-1:] for it in last.labels.labels}
    return labels.items() <= present.items()
