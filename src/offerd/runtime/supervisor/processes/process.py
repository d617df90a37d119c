"""One process of the supervisor, from the agent's request until the agent has heard how it ended.

QUEUED -> PREPARING -> QUEUED -> STARTING -> RUNNING -> LINGERING -> CLEARING -> ENDED
It is QUEUED whenever it waits for a fork, and skips PREPARING if it has no prelude.
A failure or an early kill leads straight to CLEARING.
"""

import os
from enum import Enum, auto

from offerd.runtime.supervisor.output.logfiles import Logs
from offerd.runtime.supervisor.processes.journal import Record
from offerd.runtime.supervisor.protocol import Plan

MARKER = "MESOS_SANDBOX"  # The variable by which a daemon is traced to its task, where there are no cgroups.
_OUTCOME = ("pid", "status", "error", "limitation")
_RECORDED = (
    *_OUTCOME,
    *("parent", "marker", "survives", "notes", "group", "logs"),
    *("leader", "birth", "leader_status", "is_adopted", "signal"),
)


class Stage(Enum):
    QUEUED = auto()
    PREPARING = auto()
    STARTING = auto()  # Forked, and not yet running its program.
    RUNNING = auto()
    LINGERING = auto()  # Reaped, while the rest of its process group uses the grace period.
    CLEARING = auto()  # What it left is being killed, and the rest of its output written.
    ENDED = auto()


class Child:
    def __init__(self, key: str, plan: Plan | None = None) -> None:
        self.key = key
        self.plan = plan  # Until it runs.
        self.stage = Stage.QUEUED if plan else Stage.ENDED
        self.parent = plan.parent if plan else ""
        self.marker = plan.environment.get(MARKER, "") if plan else ""
        self.survives = plan.survives if plan else 0
        self.notes = plan.notes if plan else None
        self.group = ""
        self.logs: Logs | None = None
        self.leader = 0  # The PID of its prelude or of itself, which leads a session.
        self.birth = ""
        self.leader_status: int | None = None
        self.errors = -1  # The pipe from the leader, until that runs its program.
        self.is_adopted = False  # A container engine may have started it, in cgroups of the engine's.
        self.pid = 0
        self.signal = 0  # The last one that it was sent.
        self.is_abandoned = False  # It is being stopped because its agent stayed away.
        self.status: int | None = None
        self.error = ""
        self.limitation = ""

    def report(self) -> Record:
        return {"key": self.key, "running": self.stage is not Stage.ENDED, **self._fields(_OUTCOME)}

    def record(self) -> Record:
        """A plan is large, so only that of a launch with a prelude is kept."""
        if self.stage is Stage.ENDED:
            return {"key": self.key, "stage": self.stage.name, **self._fields(_OUTCOME)}
        plan = self.plan._asdict() if self.plan and self.plan.prelude and self.stage is not Stage.STARTING else None
        return {"key": self.key, "stage": self.stage.name, "plan": plan, **self._fields(_RECORDED)}

    def signal_group(self, number: int) -> bool:
        """Whether its process group had a member."""
        try:
            if self.leader:
                os.killpg(self.leader, number)
        except OSError:
            return False
        return bool(self.leader)

    def _fields(self, names: tuple[str, ...]) -> Record:
        return {name: getattr(self, name) for name in names}


def restore(record: Record) -> Child:
    """A child of an earlier supervisor."""
    child = Child(record["key"])
    child.stage = Stage[record["stage"]]
    for name in record.keys() & (_OUTCOME if child.stage is Stage.ENDED else _RECORDED):
        setattr(child, name, record[name])
    child.logs = child.logs and Logs(*child.logs)
    if record.get("plan") and child.stage is not Stage.ENDED:
        child.plan = Plan(**record["plan"])
    return child
