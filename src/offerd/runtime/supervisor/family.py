"""The supervisor's children: starting them, signalling them, reaping them and clearing up after them.

Each child leads a session of its own, in a cgroup of its own. Its end is reported once all that it started is gone.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial

from offerd.runtime.supervisor import procfs, spawning
from offerd.runtime.supervisor.cgroups import Cgroups
from offerd.runtime.supervisor.child import Child, Stage, inherit
from offerd.runtime.supervisor.journal import Journal
from offerd.runtime.supervisor.loop import Loop
from offerd.runtime.supervisor.plan import ERROR_FILE, PID_FILE, Limits, Plan

MAX_PREPARING = 64
FIRST_RETRY_SECONDS = 0.001
LAST_RETRY_SECONDS = 30.0  # A process that SIGKILL has not ended by now is stuck in the kernel.


class Family:
    def __init__(self, loop: Loop, cgroups: Cgroups, journal: Journal, on_change: Callable[[Child], None]) -> None:
        self.children = {record["key"]: inherit(record) for record in journal.read()}
        self.live: dict[str, Child] = {}
        self.leaders: dict[int, Child] = {}
        self._members: dict[str, set[Child]] = {}  # By the key of their parent.
        self._queue: dict[Child, None] = {}
        self._ready: dict[Child, spawning.Steps] = {}
        self._preparing: set[Child] = set()
        self._lingering: set[Child] = set()
        self._loop, self._cgroups, self._journal, self._on_change = loop, cgroups, journal, on_change
        self.save()

    def launch(self, plan: Plan) -> None:
        if plan.key in self.children:
            return
        child = self.children[plan.key] = self.live[plan.key] = Child(plan.key, plan)
        with self._failing(child):
            if plan.refusal:
                raise ValueError(plan.refusal)
            child.streams.open(plan, self._loop)
            self._enclose(child, plan)
            if not plan.prelude:
                self._start(child, plan)
            elif plan.is_queued and len(self._preparing) >= MAX_PREPARING:
                self._queue[child] = None
            else:
                self._prepare(child, plan)

    def start_ready(self) -> None:
        """Forks come in a row, since after each one every page that the supervisor writes to costs it a fault."""
        ready, self._ready = self._ready, {}
        for child, outcome in zip(ready, list(map(spawning.fork, ready.values())), strict=True):
            with self._failing(child):
                self._forked(child, Stage.STARTING, outcome)
                child.streams.let_go()

    def signal(self, key: str, number: int) -> None:
        child = self.live.get(key)
        if child is None or child.stage is Stage.CLEARING:
            return
        child.signal = number
        if child.stage is Stage.QUEUED:
            child.status = signal.SIGKILL
            self._clear(child)
        elif child.stage is Stage.PREPARING or (child.stage is Stage.STARTING and number == signal.SIGKILL):
            os.kill(child.leader, signal.SIGKILL)  # It may not lead a group yet.
        elif child.stage is not Stage.STARTING:  # Or the supervisor's own handler, not yet replaced, would take it.
            child.signal_group(number)
            self._end_lingering()

    def evict(self, key: str, limitation: str, error: str) -> None:
        for child in filter(None, [self.live.get(key), *self._members.get(key, ())]):
            if child.stage is not Stage.CLEARING and not child.limitation:
                child.limitation, child.error = limitation, error
                self.signal(child.key, signal.SIGKILL)

    def limit(self, key: str, limits: Limits) -> None:
        child = self.live.get(key)
        if child.stage is not Stage.CLEARING if child else key in self._members:
            try:
                self._cgroups.limit(child.group if child else key, limits)
            except OSError as error:
                print(f"Cannot change the limits of {key}: {error}", file=sys.stderr)

    def forget(self, key: str) -> None:
        if key in self.children and key not in self.live:
            del self.children[key]
            if self._journal.is_bloated(len(self.children)):
                self.save()

    def save(self) -> None:
        self._journal.rewrite(child.record() for child in self.children.values())

    def reap(self) -> None:
        for pid, status in _exits():
            if child := self.leaders.get(pid):
                self._exited(child, status)
            else:  # It may have been started by a prelude that is still there.
                for child in self._preparing:
                    if _adoptee(child) == pid:
                        child.status = status
        self._end_lingering()

    def evict_out_of_memory(self) -> None:
        """On v1 the kernel kills one process, which may not be the task's first."""
        for child in list(self.live.values()):
            if cause := self._cgroups.out_of_memory(child.group, has_engine=child.is_adopted):
                self.evict(child.key, "mem", cause)

    @contextlib.contextmanager
    def _failing(self, child: Child) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            child.error = spawning.describe(error)
            self._clear(child)

    def _enclose(self, child: Child, plan: Plan) -> None:
        parent = self.children.get(plan.parent)
        if parent and parent.stage is not Stage.RUNNING:
            raise ValueError("the container that it was to run in is not running")
        if plan.parent:
            members = self._members.setdefault(plan.parent, set())
            members.add(child)
            if len(members) == 1 and not parent:
                self._cgroups.create(plan.parent, plan.parent_limits or {}, for_members=True)
        child.group = f"{parent.group if parent else plan.parent}/{plan.key}".lstrip("/")
        self._cgroups.create(child.group, plan.limits or {})

    def _prepare(self, child: Child, plan: Plan) -> None:
        command = plan.prelude or [], plan.prelude_environment or {}
        self._forked(child, Stage.PREPARING, spawning.fork(spawning.prelude(*command, child.streams.descriptors)))
        child.is_adopted = not plan.program
        self._preparing.add(child)
        self._announce(child)

    def _start(self, child: Child, plan: Plan) -> None:
        join_files = self._cgroups.layout.join_files(child.group)
        self.leaders.pop(child.leader, None)
        child.stage, child.leader = Stage.QUEUED, 0
        self._ready[child] = spawning.task(plan, child.streams.descriptors, join_files)

    def _forked(self, child: Child, stage: Stage, outcome: tuple[int, int] | OSError) -> None:
        if isinstance(outcome, OSError):
            raise outcome
        pid, child.errors = outcome
        self._lead(child, pid, stage)
        self._loop.watch(child.errors, partial(self._hear, child))

    def _lead(self, child: Child, pid: int, stage: Stage) -> None:
        self.leaders.pop(child.leader, None)
        child.leader, child.birth, child.stage = pid, procfs.birth(pid), stage
        self.leaders[pid] = child

    def _hear(self, child: Child) -> None:
        try:
            cause = os.read(child.errors, spawning.MAX_ERROR_BYTES)
        except BlockingIOError:
            return
        self._loop.unwatch(child.errors)
        os.close(child.errors)
        child.errors = -1
        if cause:
            child.error = cause.decode(errors="replace")
        elif child.stage is Stage.STARTING:
            self._started(child)

    def _started(self, child: Child) -> None:
        child.stage, child.pid, child.plan = Stage.RUNNING, child.leader, None
        self._announce(child)
        if child.signal:
            child.signal_group(child.signal)

    def _exited(self, child: Child, status: int) -> None:
        if child.errors >= 0:
            self._hear(child)
        if child.stage is Stage.PREPARING:
            self._preparing.remove(child)
            with self._failing(child):
                self._prepared(child, status)
            self._advance_queue()
        elif child.stage is Stage.STARTING:
            self._clear(child)
        else:
            child.status, child.stage = status, Stage.LINGERING
            self._lingering.add(child)

    def _prepared(self, child: Child, status: int) -> None:
        assert child.plan
        if child.signal:
            child.status = signal.SIGKILL
            self._clear(child)
        elif status:
            cause = procfs.read(f"{child.plan.scratch}/{ERROR_FILE}").strip().rpartition(b"\n")[2]
            raise ValueError(child.error or cause.decode(errors="replace") or "its preparation failed; see its stderr")
        elif not child.is_adopted:
            self._start(child, child.plan)
        elif pid := _adoptee(child):
            self._lead(child, pid, Stage.STARTING)
            child.streams.let_go()
            self._started(child)
            if child.status is not None:
                self._clear(child)
        else:
            raise ValueError("its container engine gave no process ID")

    def _advance_queue(self) -> None:
        while self._queue and len(self._preparing) < MAX_PREPARING:
            del self._queue[child := next(iter(self._queue))]
            assert child.plan
            with self._failing(child):
                self._prepare(child, child.plan)

    def _end_lingering(self) -> None:
        """Only SIGTERM opens a grace period. After any other signal, no SIGKILL would come to end the wait."""
        for child in [it for it in self._lingering if it.signal != signal.SIGTERM or not it.signal_group(0)]:
            if child in self._lingering:
                self._clear(child)

    def _clear(self, child: Child) -> None:
        child.stage, child.plan = Stage.CLEARING, None
        self._lingering.discard(child)
        self._queue.pop(child, None)
        self._ready.pop(child, None)
        self.leaders.pop(child.leader, None)
        child.signal_group(signal.SIGKILL)
        if child.group and (cause := self._cgroups.out_of_memory(child.group, has_engine=child.is_adopted)):
            child.limitation, child.error = "mem", cause
        for member in list(self._members.get(child.key, ())):
            self.signal(member.key, signal.SIGKILL)
        self._finish(child, FIRST_RETRY_SECONDS)

    def _finish(self, child: Child, retry: float) -> None:
        is_gone = not child.group or self._cgroups.clear(child.group, has_engine=child.is_adopted)
        if not is_gone and retry < LAST_RETRY_SECONDS:
            self._loop.call_later(retry, partial(self._finish, child, retry * 1.5))
            return
        child.stage = Stage.ENDED
        child.streams.close()
        del self.live[child.key]
        if child in (members := self._members.get(child.parent, set())):
            members.remove(child)
            if not members:
                del self._members[child.parent]
                if child.parent not in self.children:
                    self._cgroups.clear(child.parent)
        self._announce(child)

    def _announce(self, child: Child) -> None:
        self._journal.append(child.record())
        self._on_change(child)


def _adoptee(child: Child) -> int:
    return int(procfs.read(f"{child.plan.scratch}/{PID_FILE}") or 0) if child.plan and child.is_adopted else 0


def _exits() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended
