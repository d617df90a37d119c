"""The supervisor's children: starting them, signalling them, reaping them and clearing up after them.

Each child leads a session of its own, in a cgroup of its own. Its end is reported once all that it started is gone,
and all that it printed is in its logs.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice

from offerd.runtime.supervisor.cgroups.groups import Cgroups
from offerd.runtime.supervisor.output.pipes import Output, logs_of
from offerd.runtime.supervisor.processes import spawning
from offerd.runtime.supervisor.processes.flushing import Flusher
from offerd.runtime.supervisor.processes.gate import Gate
from offerd.runtime.supervisor.processes.inherited import Orphans
from offerd.runtime.supervisor.processes.journal import Journal
from offerd.runtime.supervisor.processes.orphans import marked_groups
from offerd.runtime.supervisor.processes.process import Child, Stage, restore
from offerd.runtime.supervisor.processes.provisioning_queue import Turns
from offerd.runtime.supervisor.protocol import ERROR_FILE, PID_FILE, Limits, Plan
from offerd.runtime.supervisor.system import linux, procfs
from offerd.runtime.supervisor.system.loop import Loop

FORKS_AT_ONCE = 32
FIRST_RETRY_SECONDS = 0.001
LAST_RETRY_SECONDS = 30.0  # A process that SIGKILL has not ended by now is stuck in the kernel.


class Family:
    def __init__(
        self, loop: Loop, cgroups: Cgroups, journal: Journal, output: Output, on_change: Callable[[Child], None]
    ) -> None:
        self.children: dict[str, Child] = {}
        self.live: dict[str, Child] = {}
        self.leaders: dict[int, Child] = {}
        self._members: dict[str, set[Child]] = {}  # By the key of their parent.
        self._turns: Turns[Child] = Turns()
        self._ready: dict[Child, tuple[Stage, spawning.Steps]] = {}
        self._preparing: set[Child] = set()
        self._lingering: set[Child] = set()
        self._loop, self._cgroups, self._journal, self._on_change = loop, cgroups, journal, on_change
        self._output = output
        self._orphans = Orphans(loop, lambda: output.channel.peer, self.on_exit)
        self.flusher = Flusher(loop, output, self.live, on_flushed=self._end, evict=self.evict)

    def take_over(self) -> None:
        """Carry on with the children of the last supervisor, where its journal leaves off."""
        for child in map(restore, self._journal.found.values()):
            self.children[child.key] = child
            if child.stage is not Stage.ENDED and not self._journal.is_continued:
                child.stage, child.pid, child.status = Stage.ENDED, child.pid or -1, None
                child.error = "the machine restarted"
        self._journal.found.clear()
        self.live |= {key: child for key, child in self.children.items() if child.stage is not Stage.ENDED}
        unheld = self._output.take_over({key: child.logs for key, child in self.live.items() if child.logs})
        for child in self.live.values():
            self._restore_links(child)
        groups = cache(marked_groups)
        for child in [child for child in self.live.values() if child.stage is not Stage.QUEUED]:
            self._adopt(child, groups, were_pipes_held=child.key not in unheld)
        for child in list(self.live.values()):
            self._restore_cgroups(child)
        self.save()

    def become_orphans(self) -> None:
        """Before a fork that leaves the children to another process."""
        for pid, child in self.leaders.items():
            if child.stage is not Stage.LINGERING:
                self._orphans.watch(pid, child.birth)

    def launch(self, plan: Plan) -> None:
        if plan.key in self.children:
            return
        child = self.children[plan.key] = self.live[plan.key] = Child(plan.key, plan)
        with self._failing(child):
            if plan.refusal:
                raise ValueError(plan.refusal)
            child.logs = logs_of(plan)
            self._output.open(plan)
            self._enclose(child, plan)
            if not plan.prelude:
                self._start(child, plan)
            elif plan.is_queued:
                self._turns.join(child, _tenant(plan))
                self._note(child)
            else:
                self._prepare(child, plan)

    @property
    def has_forks_due(self) -> bool:
        return bool(self._ready)

    def start_ready(self) -> None:
        self._admit()
        while self._ready:
            self._fork({child: self._ready.pop(child) for child in list(islice(self._ready, FORKS_AT_ONCE))})
            self._admit()  # A failure may have freed a place.
        if self._journal.is_bloated():
            self.save()

    def signal(self, key: str, number: int) -> None:
        if not (child := self.live.get(key)):
            return
        child.signal = number
        if child.stage is Stage.CLEARING:
            return
        self._note(child)
        if child.stage is Stage.QUEUED:
            child.status = signal.SIGKILL
            self._clear(child)
        elif child.stage is Stage.PREPARING or (child.stage is Stage.STARTING and number == signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.leader, signal.SIGKILL)  # It may not lead a group yet.
        elif child.stage is not Stage.STARTING:  # Or the supervisor's own handler, not yet replaced, would take it.
            child.signal_group(number)
            self.end_lingering()

    def evict(self, key: str, limitation: str, error: str) -> None:
        for child in filter(None, [self.live.get(key), *self._members.get(key, ())]):
            if not child.limitation:
                if child.stage is not Stage.CLEARING:
                    child.limitation, child.error = limitation, error
                self.signal(child.key, signal.SIGKILL)

    def limit(self, key: str, limits: Limits) -> None:
        child = self.live.get(key)
        if child.stage is not Stage.CLEARING if child else key in self._members:
            try:
                self._cgroups.limit(child.group if child else key, limits)
            except OSError as error:
                self.evict(key, "", f"its limits could not be changed: {spawning.describe(error)}")

    def forget(self, key: str) -> None:
        if key in self.children and key not in self.live:
            del self.children[key]
            self._journal.unwritten.pop(key, None)

    def save(self) -> None:
        self._journal.rewrite(child.record() for child in self.children.values())

    def reap(self) -> None:
        while zombie := linux.next_zombie():
            self.record_exit(*zombie)
            os.waitpid(zombie[0], 0)
            self.on_exit(*zombie)
        self.end_lingering()

    def record_exit(self, pid: int, status: int) -> None:
        """Before the process is reaped, after which only this supervisor would know."""
        if child := self.leaders.get(pid):
            child.leader_status = status
            self._journal.note(child.key, {"leader_status": status})
        else:  # It may have been started by a prelude that is still there.
            for child in self._preparing:
                if _adoptee(child) == pid:
                    child.status = status
                    self._note(child)
        self._journal.try_to_write()

    def on_exit(self, pid: int, status: int | None) -> None:
        is_orphan = pid in self._orphans
        self._orphans.unwatch(pid)
        if child := self.leaders.get(pid):
            self._exited(child, status)
        if is_orphan:
            self.end_lingering()

    def end_lingering(self) -> None:
        """Only SIGTERM opens a grace period. After any other signal, no SIGKILL would come to end the wait."""
        for child in [it for it in self._lingering if it.signal != signal.SIGTERM or not it.signal_group(0)]:
            if child in self._lingering:
                self._clear(child)

    def evict_out_of_memory(self) -> None:
        """On v1 the kernel kills one process, which may not be the task's first."""
        for child in list(self.live.values()):
            if cause := self._cgroups.out_of_memory(child.group, has_engine=child.is_adopted):
                self.evict(child.key, "mem", cause)

    @contextlib.contextmanager
    def _failing(self, child: Child) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever a plan causes fails that launch alone.
            child.error = spawning.describe(error)
            self._clear(child)

    def _restore_links(self, child: Child) -> None:
        if child.parent:
            self._members.setdefault(child.parent, set()).add(child)
        if child.stage is Stage.STARTING:
            child.stage, child.pid = Stage.RUNNING, child.leader
        if child.stage is Stage.PREPARING:
            self._preparing.add(child)
        if child.plan and child.plan.is_queued:
            self._turns.join(child, _tenant(child.plan), has_place=child.stage is Stage.PREPARING)

    def _restore_cgroups(self, child: Child) -> None:
        """Between two supervisors the root is unlocked, and another agent's supervisor may remove its empty cgroups."""
        if (plan := child.plan) and not self._cgroups.exists(child.group):
            with self._failing(child):
                if plan.parent and not self._cgroups.exists(plan.parent) and plan.parent not in self.children:
                    self._cgroups.create(plan.parent, plan.parent_limits or {}, for_members=True)
                self._cgroups.create(child.group, plan.limits or {})

    def _adopt(self, child: Child, groups: Callable[[], set[tuple[int, str | None]]], *, were_pipes_held: bool) -> None:
        fields = procfs.stat(child.leader)
        is_there = bool(fields) and procfs.birth_in(fields) == child.birth
        # A pipe's contents go when the last process closes it. An exit status would hide that loss.
        if child.pid and not were_pipes_held and (not is_there or procfs.is_zombie(fields)):
            child.stage, child.status = Stage.CLEARING, None
            child.error = child.error or "it ended while no supervisor ran, and the end of its output may be lost"
        if is_there or (child.leader, child.marker) in groups():
            self.leaders[child.leader] = child
        else:  # The number may be another process's by now.
            child.leader = 0
        if child.stage is Stage.CLEARING:
            self._clear(child)
        elif is_there and child.leader_status is None:
            self._orphans.watch(child.leader, child.birth)
        else:
            self._exited(child, child.leader_status)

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

    def _admit(self) -> None:
        for child in self._turns.admit():
            assert child.plan
            with self._failing(child):
                self._prepare(child, child.plan)

    def _prepare(self, child: Child, plan: Plan) -> None:
        command = plan.prelude or [], plan.prelude_environment or {}
        child.is_adopted = not plan.program
        self._ready[child] = Stage.PREPARING, spawning.prelude(*command, self._output.descriptors(plan))

    def _start(self, child: Child, plan: Plan) -> None:
        join_files = self._cgroups.layout.join_files(child.group)
        self.leaders.pop(child.leader, None)
        child.stage, child.leader = Stage.QUEUED, 0
        self._ready[child] = Stage.STARTING, spawning.task(plan, self._output.descriptors(plan), join_files)

    def _fork(self, ready: dict[Child, tuple[Stage, spawning.Steps]]) -> None:
        """Forks come in a row, since after each one every page that the supervisor writes to costs it a fault."""
        gate = Gate(self._journal.path)
        plans = [gate.steps(child.key) + steps for child, (_, steps) in ready.items()]
        outcomes = dict(zip(ready, list(map(spawning.fork, plans)), strict=True))
        failures = {child: outcome for child, outcome in outcomes.items() if isinstance(outcome, OSError)}
        forked = {child: outcome for child, outcome in outcomes.items() if not isinstance(outcome, OSError)}
        for child, (pid, _) in forked.items():
            self._lead(child, pid, ready[child][0])
        try:
            self._journal.write()
        except OSError as error:
            failures |= dict.fromkeys(forked, error)
        gate.answer(len(forked), are_recorded=not self._journal.unwritten)
        for child, (_, errors) in forked.items():
            os.close(errors) if child in failures else self._listen_to(child, errors)
        for child, failure in failures.items():
            child.error = spawning.describe(failure)
            self._clear(child)

    def _listen_to(self, child: Child, errors: int) -> None:
        child.errors = errors
        self._loop.watch(errors, partial(self._hear, child))
        if child.stage is Stage.PREPARING:
            self._preparing.add(child)
            self._on_change(child)
        else:
            self._output.let_go(child.key)

    def _lead(self, child: Child, pid: int, stage: Stage) -> None:
        self.leaders.pop(child.leader, None)
        child.leader, child.birth, child.leader_status, child.stage = pid, procfs.birth(pid), None, stage
        self.leaders[pid] = child
        self._note(child)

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
        self._on_change(child)
        if child.signal:
            child.signal_group(child.signal)

    def _exited(self, child: Child, status: int | None) -> None:
        if child.errors >= 0:
            self._hear(child)
        if child.stage is Stage.PREPARING:
            self._preparing.remove(child)
            self._turns.leave(child)
            with self._failing(child):
                self._prepared(child, status)
        elif child.stage is Stage.STARTING:
            self._clear(child)
        elif child.stage is Stage.RUNNING:
            child.status, child.stage = status, Stage.LINGERING
            if status is None:
                child.error = child.error or "its supervisor died, and how it ended cannot be known"
        if child.stage is Stage.LINGERING:
            self._lingering.add(child)

    def _prepared(self, child: Child, status: int | None) -> None:
        assert child.plan
        if child.signal:
            child.status = signal.SIGKILL
            self._clear(child)
        elif status is None:
            raise ValueError("its supervisor died, and how its preparation ended cannot be known")
        elif status:
            cause = procfs.read(f"{child.plan.scratch}/{ERROR_FILE}").strip().rpartition(b"\n")[2]
            raise ValueError(child.error or cause.decode(errors="replace") or "its preparation failed; see its stderr")
        elif not child.is_adopted:
            self._start(child, child.plan)
        elif pid := _adoptee(child):
            self._lead(child, pid, Stage.STARTING)
            self._output.let_go(child.key)
            self._started(child)
            if child.status is not None:
                self._clear(child)
            elif procfs.parent(pid) != os.getpid():
                self._orphans.watch(pid, child.birth)
        else:
            raise ValueError("its container engine gave no process ID")

    def _clear(self, child: Child) -> None:
        child.stage, child.plan = Stage.CLEARING, None
        self._lingering.discard(child)
        self._turns.leave(child)
        self._ready.pop(child, None)
        self.leaders.pop(child.leader, None)
        child.signal_group(signal.SIGKILL)
        if child.group and (cause := self._cgroups.out_of_memory(child.group, has_engine=child.is_adopted)):
            child.limitation, child.error = "mem", cause
            self._note(child)  # The evidence goes with the cgroup.
        for member in list(self._members.get(child.key, ())):
            self.signal(member.key, signal.SIGKILL)
        self._finish(child, FIRST_RETRY_SECONDS)

    def _finish(self, child: Child, retry: float) -> None:
        is_gone = not child.group or self._cgroups.clear(child.group, has_engine=child.is_adopted)
        if not is_gone and retry < LAST_RETRY_SECONDS:
            self._loop.call_later(retry, partial(self._finish, child, retry * 1.5))
        else:
            self.flusher.flush(child)

    def _end(self, child: Child) -> None:
        child.stage, child.logs = Stage.ENDED, None
        self._note(child)
        self._journal.try_to_write()  # First, or the next supervisor would miss the pipes of a task that has not ended.
        self._output.close(child.key)
        del self.live[child.key]
        if child in (members := self._members.get(child.parent, set())):
            members.remove(child)
            if not members:
                del self._members[child.parent]
                if child.parent not in self.children:
                    self._cgroups.clear(child.parent)
        self._on_change(child)

    def _note(self, child: Child) -> None:
        self._journal.note(child.key, child.record())


def _tenant(plan: Plan) -> tuple[str, str]:
    return plan.tenant[0], plan.tenant[1]  # JSON has made a list of it.


def _adoptee(child: Child) -> int:
    return int(procfs.read(f"{child.plan.scratch}/{PID_FILE}") or 0) if child.plan and child.is_adopted else 0
