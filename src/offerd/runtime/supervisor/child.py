"""One process of the supervisor, from the agent's request until the agent has heard how it ended.

QUEUED -> PREPARING -> QUEUED -> STARTING -> RUNNING -> LINGERING -> CLEARING -> ENDED
It is QUEUED whenever it waits for a fork, and skips PREPARING if it has no prelude.
A failure or an early kill leads straight to CLEARING.
"""

import os
import signal
from enum import Enum, auto

from offerd.runtime.supervisor import procfs
from offerd.runtime.supervisor.journal import Record
from offerd.runtime.supervisor.output import Streams
from offerd.runtime.supervisor.plan import Plan

MARKER = "MESOS_SANDBOX"  # The variable by which a daemon is traced to its task, where there are no cgroups.


class Stage(Enum):
    QUEUED = auto()
    PREPARING = auto()
    STARTING = auto()  # Forked, and not yet running its program.
    RUNNING = auto()
    LINGERING = auto()  # Reaped, while the rest of its process group uses the grace period.
    CLEARING = auto()  # What it left is being killed.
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
        self.streams = Streams()
        self.leader = 0  # The PID of its prelude or of itself, which leads a session.
        self.birth = ""
        self.errors = -1  # The pipe from the leader, until that runs its program.
        self.is_adopted = False  # A container engine may have started it, in cgroups of the engine's.
        self.pid = 0
        self.signal = 0  # The last one that it was sent.
        self.is_abandoned = False  # It is being stopped because its agent stayed away.
        self.status: int | None = None
        self.error = ""
        self.limitation = ""

    def report(self) -> Record:
        running = self.stage is not Stage.ENDED
        outcome = {"status": self.status, "error": self.error, "limitation": self.limitation}
        return {"key": self.key, "pid": self.pid, "running": running, **outcome}

    def record(self) -> Record:
        return self.report() | {"leader": self.leader, "birth": self.birth, "parent": self.parent}

    def signal_group(self, number: int) -> bool:
        """Whether its process group had a member."""
        try:
            if self.leader:
                os.killpg(self.leader, number)
        except OSError:
            return False
        return bool(self.leader)


def inherit(record: Record) -> Child:
    """A child of an earlier supervisor. If it still runs nobody can learn how it ends, so it ends now."""
    child = Child(record["key"])
    child.pid, child.status, child.error = record["pid"], record["status"], record["error"]
    child.limitation = record["limitation"]
    if record["running"]:
        child.pid, child.status = child.pid or -1, None
        child.error = "its supervisor died, or the machine restarted"
        if record["birth"] and procfs.birth(record["leader"]) == record["birth"]:
            child.leader = record["leader"]
            child.signal_group(signal.SIGKILL)
    return child
