"""One process of the supervisor, from the agent's request until the agent has heard how it ended."""

import os
from collections.abc import Sequence
from enum import IntEnum, auto

from offerd.runtime.supervisor.output.logfiles import LogSpec
from offerd.runtime.supervisor.processes.children import Child
from offerd.runtime.supervisor.protocol import SANDBOX_VARIABLE, LaunchPlan, Record
from offerd.runtime.supervisor.system.loop import Timer


class Stage(IntEnum):
    """The journal stores these names."""

    WAITING = auto()  # Nothing has been done for it, since an earlier process of its series has the slot.
    QUEUED = auto()  # Waiting for a fork: that of its provisioner, or its own.
    PREPARING = auto()  # The provisioner fetches its files or its image.
    STARTING = auto()  # Forked, and not yet running its program.
    RUNNING = auto()
    LINGERING = auto()  # Reaped, while the rest of its processes use the grace period.
    CLEARING = auto()  # What it left is being killed, and the rest of its output written.
    ENDED = auto()


class Step(IntEnum):
    BEGIN = auto()
    FORK_PROVISIONER = auto()
    PROVISIONED = auto()
    FORK = auto()
    RETRY = auto()
    EXEC = auto()
    EXIT = auto()
    CLEAR = auto()
    FLUSHED = auto()
    REBOOT = auto()


_LIVE = [stage for stage in Stage if stage is not Stage.ENDED]
TRANSITIONS: dict[tuple[Stage, Step], Stage] = {
    (Stage.WAITING, Step.BEGIN): Stage.QUEUED,
    (Stage.QUEUED, Step.FORK_PROVISIONER): Stage.PREPARING,
    (Stage.PREPARING, Step.PROVISIONED): Stage.QUEUED,
    (Stage.PREPARING, Step.FORK): Stage.STARTING,  # In an image, the provisioner has had runc fork the process.
    (Stage.QUEUED, Step.FORK): Stage.STARTING,
    (Stage.STARTING, Step.RETRY): Stage.QUEUED,  # A cloned child has failed, so a forked one tries.
    (Stage.STARTING, Step.EXEC): Stage.RUNNING,
    (Stage.RUNNING, Step.EXIT): Stage.LINGERING,
    # A failure or a kill can come at any stage, and a new supervisor repeats a clearing that was cut short.
    **{(stage, Step.CLEAR): Stage.CLEARING for stage in _LIVE},
    (Stage.CLEARING, Step.FLUSHED): Stage.ENDED,
    **{(stage, Step.REBOOT): Stage.ENDED for stage in _LIVE},  # Nothing is left to clear.
}

# These attributes are keys of reports and of the journal too, so their names change only with `protocol.VERSION`.
_OUTCOME = ("pid", "status", "error", "limitation", "peak_memory", "seconds", "is_dropped", "ended_by_itself")
_RECORDED = (
    *_OUTCOME,
    *("parent", "marker", "survives", "notes", "cgroup", "pipes", "logs"),
    *("leader", "birth", "leader_status", "uses_runc", "last_signal", "stop_signal"),
)


class SupervisedProcess:
    """Only `ProcessTable` changes one."""

    def __init__(self, key: str, plan: LaunchPlan | None = None, stage: Stage = Stage.QUEUED) -> None:
        self.key, self.stage = key, stage
        self.plan = plan  # Dropped once the program runs.
        self.parent = plan.parent if plan else ""
        self.marker = plan.environment.get(SANDBOX_VARIABLE, "") if plan else ""  # Its descendants inherit this.
        self.survives = plan.survives if plan else 0
        self.notes = plan.notes if plan else None
        self.cgroup, self.pipes = "", key  # Their names. Both may be those of an earlier process: see `spares`.
        self.spare_terms = ""  # See `spares.terms_of`. Empty if its cgroup must not go to another process.
        self.cgroup_made_at = 0.0
        self.output_watch = 0  # A `linux.new_watch` of its stdout and stderr, while it may leave a spare.
        self.report_delay = plan.report_delay if plan else 0
        self.logs: LogSpec | None = None
        self.leader = 0  # The PID that leads its session: first the provisioner's, and then its own.
        self.birth = ""  # The leader's `procfs.birth`.
        self.leader_status: int | None = None
        self.child: Child | None = None  # The leader, until it runs its program or has failed to.
        self.uses_runc = False
        self.is_abandoned = False  # It is being stopped because its agent has stayed away.
        self.pid = self.last_signal = 0
        self.has_nested_runc = False  # For a nested container, runc has made cgroups of this one's name too.
        self.stop_signal = 0  # A DOCKER container's. See `STOP_SIGNAL_FILE`.
        self.descendants: Sequence[tuple[int, str]] = ()  # Without cgroups, the PID and birth of each at the SIGTERM.
        self.is_suspended = False  # It counts as ended by SIGTERM, but its exit would kill the rest of its namespace.
        self.timer: Timer | None = None  # Ends its wait for its turn, and later its `report_delay`.
        self.successor: SupervisedProcess | None = None  # The next of its series.
        self.is_early = False  # Its child is made ahead of its turn, and that turn has not come yet.
        self.is_launched = True  # False from `prepare` until `launch`. Meanwhile it is neither recorded nor reported.
        self.is_dropped = False  # Its turn did not come.
        self.ended_by_itself = False  # Its program exited before any signal was requested for it.
        self.status: int | None = None
        self.error = self.limitation = ""
        self.began_at = self.seconds = 0.0  # When its turn came, and how long it took from then. Zero if not known.
        self.peak_memory = 0  # In bytes, once it has ended. Zero if that is not known.

    @property
    def awaits_turn(self) -> bool:
        """A process that awaits its turn is not in the journal, so the next supervisor does not know it."""
        return self.stage is Stage.WAITING or self.is_early

    def advance(self, step: Step) -> None:
        self.stage = TRANSITIONS[self.stage, step]

    def set_timer(self, timer: Timer | None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = timer

    def end_output_watch(self) -> None:
        if self.output_watch:
            os.close(self.output_watch)
            self.output_watch = 0

    def report(self) -> Record:
        if self.stage is Stage.ENDED:
            return {"key": self.key, "running": False, **self._fields(_OUTCOME)}
        return {"key": self.key, "running": True, "cgroup": self.cgroup, **self._fields(_OUTCOME)}

    def record(self) -> Record:
        """The journal's entry. A plan is large, so it is stored only while the launch is being provisioned."""
        if self.stage is Stage.ENDED:
            return {"key": self.key, "stage": self.stage.name, **self._fields(_OUTCOME)}
        plan = self.plan._asdict() if self.plan and self.plan.prelude and self.stage is not Stage.STARTING else None
        return {"key": self.key, "stage": self.stage.name, "plan": plan, **self._fields(_RECORDED)}

    def signal_group(self, number: int) -> bool:
        """Signal the process group, and return whether it had a member."""
        try:
            if self.leader:
                os.killpg(self.leader, number)
        except OSError:
            return False
        return bool(self.leader)

    def _fields(self, names: Sequence[str]) -> Record:
        return {name: getattr(self, name) for name in names}


def restore(record: Record) -> SupervisedProcess:
    """Read an earlier supervisor's entry in the journal."""
    process = SupervisedProcess(record["key"], stage=Stage[record["stage"]])
    for name in record.keys() & (_OUTCOME if process.stage is Stage.ENDED else _RECORDED):
        setattr(process, name, record[name])
    process.logs = process.logs and LogSpec(*process.logs)
    if record.get("plan") and process.stage is not Stage.ENDED:
        process.plan = LaunchPlan(**record["plan"])
    return process
