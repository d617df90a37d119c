"""What really became of each task, held against what its framework was told. The cores never see any of this."""

from dataclasses import dataclass, field

from offerd.agent.state.checkpoints import UPDATES
from offerd.master.state.master import Master
from offerd.model.errors import require
from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import Kind
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.store.group_commit import Changes
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb


@dataclass(eq=False, slots=True)
class TrackedTask:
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


@dataclass(slots=True)
class _Use:
    hostname: str
    framework_id: str
    resources: Resources
    is_dying: bool = False


class Oracle:
    def __init__(self) -> None:
        self.tasks: dict[str, TrackedTask] = {}
        self.removed_frameworks: set[str] = set()
        self._unremoved: set[bytes] = set()  # Every other framework that a master has had.
        self.capacities: dict[str, Resources] = {}  # By hostname.
        self._uses: dict[object, _Use] = {}

    def watch_frameworks(self, master: Master) -> None:
        self._unremoved |= master.frameworks.keys()
        for framework_id in list(self._unremoved):
            name = ids.text(framework_id)
            require(name not in self.removed_frameworks, "a removed framework has come back", framework=name)
            if master.is_removed(framework_id):
                self._unremoved.remove(framework_id)
                self.removed_frameworks.add(name)

    def occupy(self, user: object, hostname: str, framework_id: str, resources: Resources) -> None:
        """As in Mesos, the processors of a process that is dying are free. Its volumes, ports and GPUs are not."""
        self._uses[user] = _Use(hostname, framework_id, resources)
        uses = [use for use in self._uses.values() if use.hostname == hostname]
        counted = [use for use in uses if not use.is_dying and use.framework_id not in self.removed_frameworks]
        self._require_fit(hostname, [use.resources for use in counted], "a resource is in two places")
        exclusive = [use.resources.filter(_is_exclusive) for use in uses]
        self._require_fit(hostname, exclusive, "a volume, port or GPU was taken from a process that is dying")

    def begin_dying(self, user: object) -> None:
        self._uses[user].is_dying = True

    def vacate(self, user: object) -> None:
        del self._uses[user]

    def on_volume_destroyed(self, hostname: str, volume_id: str) -> None:
        in_use = _volumes([use.resources for use in self._uses.values() if use.hostname == hostname])
        require(volume_id not in in_use, "a volume was destroyed under a process", machine=hostname, volume=volume_id)

    def _require_fit(self, hostname: str, in_use: list[Resources], complaint: str) -> None:
        left, volumes = self.capacities[hostname], _volumes(in_use)
        require(len(set(volumes)) == len(volumes), complaint, machine=hostname, in_use=in_use)
        for resources in in_use:
            plain = resources.map_kinds(_plain)
            require(plain in left, complaint, machine=hostname, in_use=in_use)
            left -= plain

    def start(self, job: TrackedTask) -> None:
        require(not job.started, "a task was launched twice", task=job.id)
        require(not job.said_to_be_over, "a task was launched after its framework was told of its end", task=job.id)
        job.started = job.running = True
        self.occupy(job, job.hostname, job.framework_id, job.resources)

    def stop(self, job: TrackedTask) -> None:
        """Its end is certain, and may be told. It has its resources until it vacates them."""
        job.running = False
        self.begin_dying(job)

    def waive_updates(self, hostname: str) -> None:
        for job in self.tasks.values():
            job.excused |= job.hostname == hostname

    def is_owed_updates(self, job: TrackedTask) -> bool:
        return job.checkpoint and not job.excused and job.framework_id not in self.removed_frameworks

    def on_agent_write(self, changes: Changes) -> None:
        for (table, _), value in changes.items():
            if table == UPDATES and value is not None:
                status = internal.StatusUpdate.FromString(value).status
                job = self.tasks[status.task_id.value]
                job.stored.append(status.uuid)
                job.end_is_stored |= status.state in TERMINAL_TASK_STATES

    def on_executor_acknowledged(self, job: TrackedTask, uuid: bytes) -> None:
        is_safe = uuid in job.stored or job.end_is_stored or not self.is_owed_updates(job)
        require(is_safe, "an executor's update was acknowledged before it was stored", task=job.id)

    def on_update(self, status: pb.TaskStatus) -> None:
        """It has reached the framework."""
        job = self.tasks[status.task_id.value]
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
            for job in self.tasks.values()
            if self.is_owed_updates(job)
            and (job.received < len(job.stored) or (job.started and not job.running and not job.end_is_stored))
        ]


def _is_exclusive(kind: Kind) -> bool:
    return kind.name in ("ports", "gpus") or kind.volume_id is not None


def _volumes(in_use: list[Resources]) -> list[str]:
    return [kind.volume_id for resources in in_use for kind in resources.scalars if kind.volume_id]


def _plain(kind: Kind) -> Kind:
    return (kind.without_volume if kind.volume_id else kind).as_non_revocable.unreserved
