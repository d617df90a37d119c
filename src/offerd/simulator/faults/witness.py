"""What really became of each task, held against what its framework was told. The cores never see any of this."""

from dataclasses import dataclass, field

from offerd.agent.checkpoints import UPDATES
from offerd.model.errors import require
from offerd.model.kinds import Kind
from offerd.model.resources import Resources
from offerd.model.states import TERMINAL_TASK_STATES
from offerd.store.grouping import Changes
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb


@dataclass(eq=False, slots=True)
class Job:
    """A task that a framework has asked for. No ID is used twice."""

    id: str
    framework_id: str
    checkpoint: bool
    hostname: str
    resources: Resources
    seconds: float
    started: bool = False
    running: bool = False
    said_to_be_over: bool = False
    excused: bool = False  # Its agent was shut down, which gives up its updates.
    stored: list[bytes] = field(default_factory=list)  # The UUIDs of its durable updates, in order.
    end_is_stored: bool = False
    received: int = 0  # How many of those have arrived.


class Witness:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.removed_frameworks: set[str] = set()  # As in Mesos, their resources are free while their tasks die.
        self.capacities: dict[str, Resources] = {}  # By hostname.
        self._users: dict[object, tuple[str, str, Resources]] = {}

    def occupy(self, user: object, hostname: str, framework_id: str, resources: Resources) -> None:
        self._users[user] = hostname, framework_id, resources
        in_use = [
            resources
            for place, framework_id, resources in self._users.values()
            if place == hostname and framework_id not in self.removed_frameworks
        ]
        left = self.capacities[hostname]
        for resources in in_use:
            plain = resources.map_kinds(_plain)
            require(plain in left, "a resource is in two places", machine=hostname, in_use=in_use)
            left -= plain
        volumes = [kind.volume_id for resources in in_use for kind in resources.scalars if kind.volume_id]
        require(len(set(volumes)) == len(volumes), "a volume is in two places", machine=hostname, volumes=volumes)

    def vacate(self, user: object) -> None:
        del self._users[user]

    def start(self, job: Job) -> None:
        require(not job.started, "a task was launched twice", task=job.id)
        require(not job.said_to_be_over, "a task was launched after its framework was told of its end", task=job.id)
        job.started = job.running = True
        self.occupy(job, job.hostname, job.framework_id, job.resources)

    def stop(self, job: Job) -> None:
        job.running = False
        self.vacate(job)

    def excuse(self, hostname: str) -> None:
        for job in self.jobs.values():
            job.excused |= job.hostname == hostname

    def is_owed_updates(self, job: Job) -> bool:
        return job.checkpoint and not job.excused and job.framework_id not in self.removed_frameworks

    def on_agent_write(self, changes: Changes) -> None:
        for (table, _), value in changes.items():
            if table == UPDATES and value is not None:
                status = internal.StatusUpdate.FromString(value).status
                job = self.jobs[status.task_id.value]
                job.stored.append(status.uuid)
                job.end_is_stored |= status.state in TERMINAL_TASK_STATES

    def on_executor_acknowledged(self, job: Job, uuid: bytes) -> None:
        is_safe = uuid in job.stored or job.end_is_stored or not self.is_owed_updates(job)
        require(is_safe, "an executor's update was acknowledged before it was stored", task=job.id)

    def on_update(self, status: pb.TaskStatus) -> None:
        """It has reached the framework."""
        job = self.jobs[status.task_id.value]
        if status.uuid and status.state in TERMINAL_TASK_STATES:
            require(not job.running, "a framework was told of the end of a task that runs", task=job.id)
            job.said_to_be_over = True
        if status.uuid and self.is_owed_updates(job):
            require(status.uuid in job.stored, "an update was sent before it was stored", task=job.id)
            place = job.stored.index(status.uuid)
            require(place <= job.received, "an update overtook an earlier one", task=job.id)
            job.received = max(job.received, place + 1)

    def undelivered(self) -> list[str]:
        """Tasks of checkpointing frameworks that have updates to come, or that ended without one."""
        return [
            job.id
            for job in self.jobs.values()
            if self.is_owed_updates(job)
            and (job.received < len(job.stored) or (job.started and not job.running and not job.end_is_stored))
        ]


def _plain(kind: Kind) -> Kind:
    return (kind.without_volume if kind.volume_id else kind).as_firm.unreserved
