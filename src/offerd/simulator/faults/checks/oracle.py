"""The oracle knows what really became of each task, and checks what frameworks are told. The cores never see it."""

from dataclasses import dataclass, field

from offerd.master.state.master import Master
from offerd.model.errors import require
from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import Kind
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire import ids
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
    end_was_reported: bool = False
    updates_waived: bool = False  # An agent that is shut down need not deliver its tasks' updates.
    stored: list[bytes] = field(default_factory=list)  # The UUIDs of its durable updates, in order.
    end_is_stored: bool = False
    received: int = 0  # How many of the stored updates have reached the framework.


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
        self._known_frameworks: set[str] = set()  # Frameworks that a master has had and has not removed.
        self.capacities: dict[str, Resources] = {}  # By hostname.
        self._uses: dict[object, _Use] = {}

    def watch_frameworks(self, master: Master) -> None:
        self._known_frameworks.update(map(ids.text, master.frameworks))
        for name in list(self._known_frameworks):
            require(name not in self.removed_frameworks, "a removed framework has come back", framework=name)
            if master.is_removed(ids.encode(name)):
                self._known_frameworks.remove(name)
                self.removed_frameworks.add(name)

    def acquire(self, holder: object, hostname: str, framework_id: str, resources: Resources) -> None:
        """Record that a task or an executor has these resources, and check that nobody else has them.

        As in Mesos, the processors and memory of a dying process count as free. Its volumes, ports and GPUs do not.
        """
        self._uses[holder] = _Use(hostname, framework_id, resources)
        uses = [use for use in self._uses.values() if use.hostname == hostname]
        counted = [use for use in uses if not use.is_dying and use.framework_id not in self.removed_frameworks]
        self._require_fit(hostname, [use.resources for use in counted], "a resource is in two places")
        exclusive = [use.resources.filter(_is_exclusive) for use in uses]
        self._require_fit(hostname, exclusive, "a volume, port or GPU was taken from a process that is dying")

    def begin_dying(self, holder: object) -> None:
        self._uses[holder].is_dying = True

    def release(self, holder: object) -> None:
        del self._uses[holder]

    def on_volume_destroyed(self, hostname: str, volume_id: str) -> None:
        in_use = _volumes([use.resources for use in self._uses.values() if use.hostname == hostname])
        require(volume_id not in in_use, "a volume was destroyed under a process", machine=hostname, volume=volume_id)

    def _require_fit(self, hostname: str, in_use: list[Resources], message: str) -> None:
        left, volumes = self.capacities[hostname], _volumes(in_use)
        require(len(set(volumes)) == len(volumes), message, machine=hostname, in_use=in_use)
        for resources in in_use:
            plain = resources.map_kinds(_plain)
            require(plain in left, message, machine=hostname, in_use=in_use)
            left -= plain

    def start(self, task: TrackedTask) -> None:
        require(not task.started, "a task was launched twice", task=task.id)
        require(not task.end_was_reported, "a task was launched after its framework was told of its end", task=task.id)
        task.started = task.running = True
        self.acquire(task, task.hostname, task.framework_id, task.resources)

    def stop(self, task: TrackedTask) -> None:
        """The task is certain to end, so its framework may be told. It keeps its resources until `release`."""
        task.running = False
        self.begin_dying(task)

    def waive_updates(self, hostname: str) -> None:
        for task in self.tasks.values():
            task.updates_waived |= task.hostname == hostname

    def _needs_updates(self, task: TrackedTask) -> bool:
        return task.checkpoint and not task.updates_waived and task.framework_id not in self.removed_frameworks

    def on_update_stored(self, status: pb.TaskStatus) -> None:
        task = self.tasks[status.task_id.value]
        task.stored.append(status.uuid)
        task.end_is_stored |= status.state in TERMINAL_TASK_STATES

    def on_executor_acknowledged(self, task: TrackedTask, uuid: bytes) -> None:
        is_safe = uuid in task.stored or task.end_is_stored or not self._needs_updates(task)
        require(is_safe, "an executor's update was acknowledged before it was stored", task=task.id)

    def on_update_received(self, status: pb.TaskStatus) -> None:
        """Check an update that has reached its framework."""
        task = self.tasks[status.task_id.value]
        if status.uuid and status.state in TERMINAL_TASK_STATES:
            require(not task.running, "a framework was told of the end of a task that runs", task=task.id)
            task.end_was_reported = True
        if status.uuid and self._needs_updates(task):
            require(status.uuid in task.stored, "an update was sent before it was stored", task=task.id)
            place = task.stored.index(status.uuid)
            require(place <= task.received, "an update overtook an earlier one", task=task.id)
            task.received = max(task.received, place + 1)

    def undelivered(self) -> list[str]:
        """The tasks of checkpointing frameworks that have updates still to come, or that ended without one."""
        return [
            task.id
            for task in self.tasks.values()
            if self._needs_updates(task)
            and (task.received < len(task.stored) or (task.started and not task.running and not task.end_is_stored))
        ]


def _is_exclusive(kind: Kind) -> bool:
    return kind.name in ("ports", "gpus") or kind.volume_id is not None


def _volumes(in_use: list[Resources]) -> list[str]:
    return [kind.volume_id for resources in in_use for kind in resources.scalars if kind.volume_id]


def _plain(kind: Kind) -> Kind:
    return (kind.without_volume if kind.volume_id else kind).as_non_revocable.unreserved
