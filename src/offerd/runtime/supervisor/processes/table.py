"""The supervisor's processes: starting them, signalling them, reaping them and clearing up after them.

Each leads a session of its own, in a cgroup of its own. Its end is reported once all that it started is gone, and all
that it printed is in its logs. The sections below follow the stages in `process`.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import filterfalse

from offerd.runtime.supervisor.cgroups.task_cgroups import Cgroups
from offerd.runtime.supervisor.output.flushing import Flusher
from offerd.runtime.supervisor.output.pipes import OutputPipes, logs_of
from offerd.runtime.supervisor.processes import spares, spawning, terminating
from offerd.runtime.supervisor.processes.children import READY, Child, ClonedChild, clone_or_fork
from offerd.runtime.supervisor.processes.inherited import POLL_SECONDS, InheritedProcesses, was_never_released
from offerd.runtime.supervisor.processes.journal import ProcessJournal
from offerd.runtime.supervisor.processes.orphans import marked_groups
from offerd.runtime.supervisor.processes.process import Stage, Step, SupervisedProcess, restore
from offerd.runtime.supervisor.processes.provisioning_queue import ProvisioningQueue
from offerd.runtime.supervisor.protocol import ERROR_FILE, PID_FILE, STOP_SIGNAL_FILE, CgroupLimits, LaunchPlan
from offerd.runtime.supervisor.system import linux, procfs
from offerd.runtime.supervisor.system.loop import EventLoop

FIRST_RETRY_SECONDS = 0.001
LAST_RETRY_SECONDS = 30.0  # A process that SIGKILL has not ended by now is stuck in the kernel.
ABANDONED_GRACE_SECONDS = 3.0


class ProcessTable:
    def __init__(
        self,
        loop: EventLoop,
        cgroups: Cgroups,
        journal: ProcessJournal,
        pipes: OutputPipes,
        report: Callable[..., None],
    ) -> None:
        self._loop, self._cgroups, self._journal, self._pipes, self._report = loop, cgroups, journal, pipes, report
        self.known: dict[str, SupervisedProcess] = {}  # By key, until the agent says `forget`.
        self.live: dict[str, SupervisedProcess] = {}  # Those that are not ENDED.
        self.leaders: dict[int, SupervisedProcess] = {}  # By the PID that leads the session.
        self.due_forks: dict[SupervisedProcess, tuple[Step, Callable[[], Child]]] = {}
        self.unreleased: set[Child] = set()  # Children that have their turn, and may not be in the journal yet.
        self._nested: dict[str, set[SupervisedProcess]] = {}  # By the key of their parent container.
        self._passed_on: set[str] = set()  # The cgroups that are spares, or that a later process has taken over.
        self.spares = spares.Spares(loop, self._remove_spare)
        self._queue: ProvisioningQueue[SupervisedProcess] = ProvisioningQueue()
        self._preparing: set[SupervisedProcess] = set()
        self._lingering: set[SupervisedProcess] = set()
        self._unterminated: set[SupervisedProcess] = set()  # These get SIGTERM at the end of this turn.
        self._inherited = InheritedProcesses(loop, pipes.channel, self.on_exit)
        self.flusher = Flusher(loop, pipes, lambda key: self.live[key].last_signal, self._end, self._on_unwritable_log)

    # The agent's requests.

    def prepare(self, plan: LaunchPlan) -> None:
        process = self._add(plan)
        process.is_launched = False
        self._begin_early(process)

    def launch(self, plan: LaunchPlan) -> None:
        if (process := self.known.get(plan.key)) and process.is_launched:
            return
        process = process or self._add(plan)
        process.is_launched = True
        if not process.awaits_turn:  # It has failed while it was prepared, and its end is about to be reported.
            return
        if plan.is_killed or plan.refusal:
            process.error, process.status = plan.refusal, signal.SIGKILL if plan.is_killed else None
            self._clear(process)
        elif not plan.turn:
            self._give_turn(process)
        elif not (earlier := self.known.get(plan.turn[0])) or earlier.successor:
            self._drop(process)
        elif earlier.stage is Stage.ENDED:
            self._pass_turn(earlier, process)
        else:
            earlier.successor = process
            process.set_timer(self._loop.call_later(plan.turn[1], partial(self._drop, process)))
            if earlier.stage in (Stage.STARTING, Stage.RUNNING) and not earlier.awaits_turn:
                self._begin_early(process)

    def signal(self, key: str, number: int) -> None:
        if not (process := self.live.get(key)):
            return
        process.last_signal = number
        if process.stage is Stage.CLEARING:
            return
        self._record(process)
        if process.awaits_turn or process.stage is Stage.QUEUED:
            process.status = signal.SIGKILL
            self._clear(process)
        elif process.stage is Stage.PREPARING or (process.stage is Stage.STARTING and number == signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.leader, signal.SIGKILL)  # The leader may not have made its process group yet.
        elif process.stage is not Stage.STARTING:  # Until `exec`, the supervisor's own handler would swallow it.
            self._deliver(process, number)
        else:
            self._end_report_delay(process)

    def evict(self, key: str, limitation: str, error: str) -> None:
        for process in filter(None, [self.live.get(key), *self._nested.get(key, ())]):
            if not process.limitation:
                if process.stage is not Stage.CLEARING:
                    process.limitation, process.error = limitation, error
                self.signal(process.key, signal.SIGKILL)

    def limit(self, key: str, limits: CgroupLimits) -> None:
        process = self.live.get(key)
        if process.stage not in (Stage.WAITING, Stage.CLEARING) if process else key in self._nested:
            if process:
                process.spare_terms = ""
            try:
                self._cgroups.limit(process.cgroup if process else key, limits)
            except OSError as error:
                self.evict(key, "", f"its limits could not be changed: {spawning.describe(error)}")

    def forget(self, key: str) -> None:
        if key in self.known and key not in self.live:
            del self.known[key]
            self._journal.discard(key)

    def kill_all(self) -> None:
        for process in list(self.live.values()):
            if process.stage is not Stage.CLEARING:
                process.error = "its supervisor was told to stop"
            self.signal(process.key, signal.SIGKILL)

    def drop_waiting(self) -> None:
        """The next agent would not know which processes wait, and would count the resources of each."""
        for process in list(self.live.values()):
            self._drop(process)

    # From WAITING to RUNNING.

    def _add(self, plan: LaunchPlan) -> SupervisedProcess:
        process = self.known[plan.key] = self.live[plan.key] = SupervisedProcess(plan.key, plan, Stage.WAITING)
        return process

    def _pass_turn(self, earlier: SupervisedProcess, process: SupervisedProcess) -> None:
        """If `earlier` never ran, the process before it may still have the slot, so `process` is dropped."""
        if earlier.pid > 0:
            self._give_turn(process)
        else:  # In the loop's next pass, since dropping a long series at once would overflow the stack.
            process.set_timer(self._loop.call_later(0, partial(self._drop, process)))

    def _drop(self, process: SupervisedProcess) -> None:
        if process.awaits_turn:
            process.is_dropped = True
            self._clear(process)

    def _give_turn(self, process: SupervisedProcess) -> None:
        process.began_at, process.is_early = time.monotonic(), False
        process.set_timer(None)
        if process.stage is Stage.WAITING:
            self._begin(process)
        elif child := process.child:
            self.unreleased.add(child)
            if not self._hear_child(process, child):
                self._listen(process, child)

    def _begin_early(self, process: SupervisedProcess | None) -> None:
        """Make a brief process's child while its slot is in use, or its launch is being stored. The child waits."""
        if process and process.stage is Stage.WAITING and process.plan and spares.is_brief(process.plan):
            process.is_early = True
            self._begin(process)

    def _begin(self, process: SupervisedProcess) -> None:
        plan = process.plan
        assert plan
        process.advance(Step.BEGIN)
        process.spare_terms, process.cgroup_made_at = spares.terms_of(plan), time.monotonic()
        if spare := self.spares.take(process.spare_terms):
            process.cgroup, process.cgroup_made_at = spare
            process.pipes = process.cgroup
        with self._clearing_on_error(process):
            process.logs = logs_of(plan)
            self._pipes.open(process.pipes, plan)
            if not process.cgroup:
                self._create_cgroups(process, plan)
            if not plan.prelude:
                self._schedule_program(process, plan)
            elif plan.is_queued:
                self._queue.join(process, (plan.tenant[0], plan.tenant[1]))
                self._record(process)
            else:
                self._schedule_provisioner(process, plan)

    def fork_due(self) -> None:
        self._admit()
        while self.due_forks:
            with self._clearing_on_error(process := next(iter(self.due_forks))):
                self._fork(process, *self.due_forks.pop(process))
            self._admit()  # A failed launch may have made room in the queue.
        if self._journal.is_bloated():
            self.rewrite_journal()

    def _create_cgroups(self, process: SupervisedProcess, plan: LaunchPlan) -> None:
        """Make ROOT/KEY, or ROOT/PARENT/KEY for a nested container. The process joins it after the fork."""
        if parent := self.known.get(plan.parent):
            self._end_report_delay(parent)
        if parent and parent.stage is not Stage.RUNNING:
            raise ValueError("the container that it was to run in is not running")
        if parent:
            parent.spare_terms = ""
            parent.has_nested_runc |= not plan.program
        if plan.parent:
            siblings = self._nested.setdefault(plan.parent, set())
            siblings.add(process)
            if len(siblings) == 1 and not parent:  # A default executor has no process, so its first task does this.
                self._cgroups.create(plan.parent, plan.parent_limits or {}, for_nested=True)
        process.cgroup = f"{parent.cgroup if parent else plan.parent}/{plan.key}".lstrip("/")
        self._cgroups.create(process.cgroup, plan.limits or {})

    def _admit(self) -> None:
        for process in self._queue.admit():
            assert process.plan
            with self._clearing_on_error(process):
                self._schedule_provisioner(process, process.plan)

    def _schedule_provisioner(self, process: SupervisedProcess, plan: LaunchPlan) -> None:
        process.uses_runc = not plan.program
        execution = spawning.of_provisioner(plan, self._pipes.streams(process.pipes, plan))
        self.due_forks[process] = Step.FORK_PROVISIONER, partial(Child, execution)

    def _schedule_program(self, process: SupervisedProcess, plan: LaunchPlan, *, may_clone: bool = True) -> None:
        streams = self._pipes.streams(process.pipes, plan)
        if process.spare_terms and not process.output_watch:
            process.output_watch = linux.new_watch()
        join_files = self._cgroups.layout.join_files(process.cgroup)
        execution = spawning.of_task(plan, streams, join_files, process.output_watch)
        # A parent's cgroup may be short of memory, and the kernel kills all that share the memory of its victim.
        make_child = clone_or_fork if may_clone and not plan.parent else Child
        self.due_forks[process] = Step.FORK, partial(make_child, execution)

    def _fork(self, process: SupervisedProcess, step: Step, make_child: Callable[[], Child]) -> None:
        process.child = child = make_child()
        self._set_leader(process, child.pid, step)
        if not process.is_early:
            self._listen(process, child)
            self.unreleased.add(child)
        if process.stage is Stage.PREPARING:
            self._preparing.add(process)

    def _set_leader(self, process: SupervisedProcess, pid: int, step: Step) -> None:
        self.leaders.pop(process.leader, None)
        process.advance(step)
        process.leader, process.birth, process.leader_status = pid, procfs.birth(pid), None
        self.leaders[pid] = process

    def _listen(self, process: SupervisedProcess, child: Child) -> None:
        self._loop.watch(child.channel, partial(self._hear_child, process, child))

    def _hear_child(self, process: SupervisedProcess, child: Child) -> bool:
        """Handle the child's next message, and return whether there was one."""
        if (message := child.receive()) is None:
            return False
        self.unreleased.discard(child)
        if not message:
            self._loop.unwatch(child.channel)
            child.close()
        elif message.startswith(READY) and process.child is child and self._record_start(process):
            child.release(message)
            self._on_release(process, child)
            return True
        else:
            child.dismiss()
            self._listen(process, child)
        if process.child is child:
            process.child = None
            if message and isinstance(child, ClonedChild):
                self._fork_again(process)
            elif message:
                process.error = message.decode(errors="replace")
            elif process.stage is Stage.STARTING:
                self._on_exec(process)
        return True

    def _on_release(self, process: SupervisedProcess, child: Child) -> None:
        if process.report_delay and process.stage is Stage.STARTING and not process.last_signal:
            self._loop.unwatch(child.channel)  # A brief process then wakes the supervisor only by its exit.
            process.set_timer(self._loop.call_later(process.report_delay, partial(self._end_report_delay, process)))
            self._begin_early(process.successor)
        else:
            self._listen(process, child)

    def _end_report_delay(self, process: SupervisedProcess) -> None:
        if process.stage is Stage.STARTING and not process.is_early and (child := process.child):
            process.report_delay = 0
            self._listen(process, child)
            self._hear_child(process, child)

    def _record_start(self, process: SupervisedProcess) -> bool:
        self._record(process)
        try:
            self._journal.write()
        except OSError as error:
            process.error = spawning.describe(error)
            self._clear(process)
            return False
        if process.stage is Stage.PREPARING:
            self._report(process.report())
        return True

    def _fork_again(self, process: SupervisedProcess) -> None:
        assert process.plan
        process.advance(Step.RETRY)
        self.leaders.pop(process.leader, None)
        process.leader = 0
        with self._clearing_on_error(process):
            self._schedule_program(process, process.plan, may_clone=False)
        if process.last_signal == signal.SIGKILL:
            self.signal(process.key, signal.SIGKILL)

    def _on_exec(self, process: SupervisedProcess) -> None:
        process.advance(Step.EXEC)
        self._pipes.close_named_streams(process.pipes)
        process.pid, process.plan = process.leader, None
        if not process.report_delay or process.leader_status is None:
            self._report(process.report())
            if process.output_watch:  # A task that lasts leaves no spare, and need not cost this descriptor.
                self._loop.call_later(spares.MAX_AGE_SECONDS, process.end_output_watch)
        if process.last_signal:
            self._deliver(process, process.last_signal)

    def _on_provisioner_exit(self, process: SupervisedProcess, status: int | None) -> None:
        assert process.plan
        if process.last_signal:
            process.status = signal.SIGKILL
            self._clear(process)
        elif status is None:
            raise ValueError("its supervisor died, and how its preparation ended cannot be known")
        elif status:
            cause = procfs.read(f"{process.plan.scratch}/{ERROR_FILE}").strip().rpartition(b"\n")[2]
            raise ValueError(
                process.error or cause.decode(errors="replace") or "its preparation failed; see its stderr"
            )
        elif not process.uses_runc:
            process.advance(Step.PROVISIONED)
            self.leaders.pop(process.leader, None)
            process.leader = 0
            self._schedule_program(process, process.plan)
        elif pid := _pid_from_runc(process):
            process.stop_signal = procfs.number(f"{process.plan.scratch}/{STOP_SIGNAL_FILE}")
            self._set_leader(process, pid, Step.FORK)
            self._record(process)
            self._on_exec(process)
            if process.status is not None:
                self._clear(process)
            elif procfs.parent(pid) != os.getpid():
                self._inherited.watch(pid, process.birth)
        else:
            raise ValueError("its container engine gave no process ID")

    # From RUNNING to ENDED.

    def _deliver(self, process: SupervisedProcess, number: int) -> None:
        if number != signal.SIGTERM:
            process.signal_group(number)
            self.end_lingering()
            return
        if not self._unterminated:
            self._loop.call_later(0, self._terminate_due)
        self._unterminated.add(process)

    def _terminate_due(self) -> None:
        due = [it for it in self._unterminated if it.stage in (Stage.RUNNING, Stage.LINGERING) and not it.is_suspended]
        self._unterminated.clear()
        terminating.terminate(due, self._cgroups)
        for process in due:
            if process.is_suspended:
                self._kill_when_alone(process, FIRST_RETRY_SECONDS)
        self.end_lingering()

    def _kill_when_alone(self, process: SupervisedProcess, retry: float) -> None:
        if process.stage is not Stage.RUNNING:
            return
        if terminating.others(process, self._cgroups):
            self._loop.call_later(retry, partial(self._kill_when_alone, process, min(retry * 1.5, POLL_SECONDS)))
        else:
            process.signal_group(signal.SIGKILL)

    def evict_out_of_memory(self) -> None:
        """On cgroups v1 the kernel kills only one process, which may not be the task's first."""
        for process in list(self.live.values()):
            if cause := self._out_of_memory(process):
                self.evict(process.key, "mem", cause)

    def _out_of_memory(self, process: SupervisedProcess) -> str:
        return process.cgroup and self._cgroups.out_of_memory(process.cgroup, uses_runc=process.uses_runc)

    def stop_abandoned(self, seconds_without_agent: float) -> None:
        """An agent that returns within the grace period knows nothing of this, so the SIGKILL comes in any case."""
        for process in [it for it in self.live.values() if it.stage is not Stage.CLEARING]:
            if process.survives <= seconds_without_agent and not process.is_abandoned:
                process.is_abandoned = True
                cause = "it was stopped because its agent stayed away for over --recovery_timeout"
                process.error = process.error or cause
                self._loop.call_later(ABANDONED_GRACE_SECONDS, partial(self.signal, process.key, signal.SIGKILL))
                if process.last_signal not in (signal.SIGTERM, signal.SIGKILL):
                    self.signal(process.key, signal.SIGTERM)

    def reap(self) -> None:
        while zombie := linux.next_zombie():
            self.record_exit(*zombie)
            usage = os.wait4(zombie[0], 0)[2]
            if (process := self.leaders.get(zombie[0])) and process.stage is not Stage.PREPARING:
                process.peak_memory = usage.ru_maxrss * 1024  # Of its largest process. The cgroup may know better.
            self.on_exit(*zombie)
        self.end_lingering()

    def record_exit(self, pid: int, status: int) -> None:
        """Write a zombie's status to the journal. Once it is reaped, the kernel would tell no later supervisor."""
        if leader := self.leaders.get(pid):
            leader.leader_status = status
            if not leader.is_early:
                is_recorded = leader.child not in self.unreleased
                self._journal.note(leader.key, {"leader_status": status} if is_recorded else leader.record())
        else:  # A process that runc started can exit before its provisioner does.
            for process in self._preparing:
                if _pid_from_runc(process) == pid:
                    process.status = status
                    self._record(process)
        self._journal.try_to_write()

    def on_exit(self, pid: int, status: int | None) -> None:
        was_inherited = self._inherited.unwatch(pid)
        if process := self.leaders.get(pid):
            self._on_leader_exit(process, status)
        if was_inherited:
            self.end_lingering()

    def end_lingering(self) -> None:
        """Only SIGTERM opens a grace period. After any other signal, no SIGKILL would come to end the wait."""
        for process in [it for it in self._lingering if it.last_signal != signal.SIGTERM or self._is_alone(it)]:
            if process in self._lingering:
                self._clear(process)

    def _is_alone(self, process: SupervisedProcess) -> bool:
        if process in self._unterminated:
            return False
        return bool(process.stop_signal) or not (process.signal_group(0) or terminating.others(process, self._cgroups))

    def _on_unwritable_log(self, key: str, cause: str) -> None:
        if key in self.live:
            self.evict(key, "disk", cause)

    def _on_leader_exit(self, process: SupervisedProcess, status: int | None) -> None:
        self._drop(process)  # Before its turn, only a failure or a stray signal ends a child.
        while process.child and self._hear_child(process, process.child):
            pass
        if process.stage is Stage.PREPARING:
            self._preparing.remove(process)
            self._queue.leave(process)
            with self._clearing_on_error(process):
                self._on_provisioner_exit(process, status)
        elif process.stage is Stage.STARTING:
            self._clear(process)
        elif process.stage is Stage.RUNNING:
            process.advance(Step.EXIT)
            process.ended_by_itself = status is not None and not process.last_signal
            process.status = signal.SIGTERM if process.is_suspended and status == signal.SIGKILL else status
            if status is None:
                process.error = process.error or "its supervisor died, and how it ended cannot be known"
        if process.stage is Stage.LINGERING:
            self._lingering.add(process)

    @contextlib.contextmanager
    def _clearing_on_error(self, process: SupervisedProcess) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever a plan causes fails that launch alone.
            process.error = spawning.describe(error)
            self._clear(process)

    def _clear(self, process: SupervisedProcess) -> None:
        process.advance(Step.CLEAR)
        if process.is_early and process.child:
            process.child.dismiss()
            self._listen(process, process.child)
        process.plan, process.child, process.is_early = None, None, False
        self._lingering.discard(process)
        self._preparing.discard(process)
        self._queue.leave(process)
        self.due_forks.pop(process, None)
        self.leaders.pop(process.leader, None)
        process.signal_group(signal.SIGKILL)
        # The memory of a child that ran no program was the supervisor's.
        process.peak_memory = process.pid and (self._cgroups.peak_memory(process.cgroup) or process.peak_memory)
        if cause := self._out_of_memory(process):
            process.limitation, process.error = "mem", cause
            self._record(process)  # The kernel's count of kills goes with the cgroup.
        for nested in list(self._nested.get(process.key, ())):
            self.signal(nested.key, signal.SIGKILL)
        is_spare = (
            spares.is_fit(process) and self._cgroups.is_empty(process.cgroup) and spares.is_output_closed(process)
        )
        process.end_output_watch()
        if is_spare:
            self._passed_on.add(process.cgroup)
            self.flusher.flush(process.key, process.pipes)
        else:
            self._passed_on.discard(process.cgroup)
            self._remove_cgroup(process, FIRST_RETRY_SECONDS)

    def _remove_cgroup(self, process: SupervisedProcess, retry: float) -> None:
        uses_runc = process.uses_runc or process.has_nested_runc
        is_gone = not process.cgroup or self._cgroups.clear(process.cgroup, uses_runc=uses_runc)
        if not is_gone and retry < LAST_RETRY_SECONDS:
            self._loop.call_later(retry, partial(self._remove_cgroup, process, retry * 1.5))
        else:
            self.flusher.flush(process.key, process.pipes)

    def _end(self, key: str, cause_of_loss: str) -> None:
        process = self.live.pop(key)
        if cause_of_loss:
            causes = filter(None, [process.error.rstrip("."), cause_of_loss, "The end of its output is lost."])
            process.limitation, process.error = process.limitation or "disk", ". ".join(dict.fromkeys(causes))
        process.advance(Step.FLUSHED)
        process.logs, process.seconds = None, process.began_at and round(time.monotonic() - process.began_at, 6)
        process.set_timer(None)
        self._record(process)
        self._journal.try_to_write()  # First, or the next supervisor would miss the pipes of a task that has not ended.
        if process.cgroup not in self._passed_on:
            self._pipes.close(process.pipes)
        elif cause_of_loss:
            self._remove_spare(process.cgroup)
        else:
            self.spares.put(process.spare_terms, process.cgroup, process.cgroup_made_at)
        if process in (siblings := self._nested.get(process.parent, set())):
            siblings.remove(process)
            if not siblings:
                del self._nested[process.parent]
                self._remove_unused_cgroup(process.parent, FIRST_RETRY_SECONDS)
        if not process.is_launched:
            self.forget(key)
            return
        successor, process.successor = process.successor, None
        has_successor = bool(successor and successor.awaits_turn)
        self._report(process.report(), may_wait=has_successor)  # The slot stays in use, so the report is not urgent.
        if successor and has_successor:
            self._pass_turn(process, successor)

    def _remove_spare(self, name: str) -> None:
        self._passed_on.remove(name)
        self._pipes.close(name)
        self._remove_unused_cgroup(name, FIRST_RETRY_SECONDS)

    def _remove_unused_cgroup(self, key: str, retry: float) -> None:
        """A default executor's cgroup goes with its last task. It may have a process that keeps its namespaces."""
        is_due = not (key in self.live or key in self._nested or key in self._passed_on)
        if is_due and not self._cgroups.clear(key, uses_runc=True) and retry < LAST_RETRY_SECONDS:
            self._loop.call_later(retry, partial(self._remove_unused_cgroup, key, retry * 1.5))

    # The journal, and taking over from another supervisor.

    def rewrite_journal(self) -> None:
        self._journal.rewrite(it.record() for it in self.known.values() if it.is_launched and not it.awaits_turn)

    def watch_as_inherited(self) -> None:
        """Prepare for the fork that replaces the reaper, after which the processes are the new reaper's children."""
        for pid, process in self.leaders.items():
            if process.stage is not Stage.LINGERING:
                self._inherited.watch(pid, process.birth)

    def take_over(self) -> None:
        """Carry on with the processes of the last supervisor, where its journal leaves off."""
        for process in filterfalse(was_never_released, map(restore, self._journal.found.values())):
            self.known[process.key] = process
            if process.stage is not Stage.ENDED and not self._journal.is_continued:
                process.advance(Step.REBOOT)
                process.pid, process.status, process.error = process.pid or -1, None, "the machine restarted"
        self._journal.found.clear()
        self.live |= {key: process for key, process in self.known.items() if process.stage is not Stage.ENDED}
        unheld = self._pipes.take_over({it.pipes: (it.key, it.logs) for it in self.live.values() if it.logs})
        for process in self.live.values():
            self._restore_indexes(process)
        groups = cache(marked_groups)
        for process in [it for it in self.live.values() if it.stage is not Stage.QUEUED]:
            self._adopt(process, groups, were_pipes_held=process.pipes not in unheld)
        for process in list(self.live.values()):
            self._restore_cgroups(process)
        for key in self._cgroups.top_level():  # A launch that was never recorded may not be repeated.
            self._remove_unused_cgroup(key, FIRST_RETRY_SECONDS)
        self.rewrite_journal()

    def _record(self, process: SupervisedProcess) -> None:
        if process.is_launched:
            self._journal.note(process.key, process.record())

    def _restore_indexes(self, process: SupervisedProcess) -> None:
        if process.parent:
            self._nested.setdefault(process.parent, set()).add(process)
        if process.pipes != process.key:
            self._passed_on.add(process.cgroup)
        if process.stage is Stage.STARTING:  # The journal does not record an `exec`.
            process.advance(Step.EXEC)
            process.pid = process.leader
        if process.stage is Stage.PREPARING:
            self._preparing.add(process)
        if (plan := process.plan) and plan.is_queued:
            self._queue.join(process, (plan.tenant[0], plan.tenant[1]), is_running=process.stage is Stage.PREPARING)

    def _adopt(
        self, process: SupervisedProcess, groups: Callable[[], set[tuple[int, str | None]]], *, were_pipes_held: bool
    ) -> None:
        fields = procfs.stat(process.leader)
        exists = bool(fields) and procfs.birth_in(fields) == process.birth
        # A pipe's contents go when the last process closes it. An exit status would hide that loss.
        if is_lost := process.pid and not were_pipes_held and (not exists or procfs.is_zombie(fields)):
            cause = "it ended while no supervisor ran, and the end of its output may be lost"
            process.status, process.error = None, process.error or cause
        if exists or (process.leader, process.marker) in groups():
            self.leaders[process.leader] = process
        else:  # The PID may be another process's by now.
            process.leader = 0
        if is_lost or process.stage is Stage.CLEARING:
            self._clear(process)
        elif exists and process.leader_status is None:
            self._inherited.watch(process.leader, process.birth)
        else:
            self._on_leader_exit(process, process.leader_status)

    def _restore_cgroups(self, process: SupervisedProcess) -> None:
        """Between two supervisors the root is unlocked, and another agent's supervisor may remove its empty cgroups."""
        if (plan := process.plan) and not self._cgroups.exists(process.cgroup):
            with self._clearing_on_error(process):
                if plan.parent and not self._cgroups.exists(plan.parent) and plan.parent not in self.known:
                    self._cgroups.create(plan.parent, plan.parent_limits or {}, for_nested=True)
                self._cgroups.create(process.cgroup, plan.limits or {})


def _pid_from_runc(process: SupervisedProcess) -> int:
    return int(procfs.read(f"{process.plan.scratch}/{PID_FILE}") or 0) if process.plan and process.uses_runc else 0
