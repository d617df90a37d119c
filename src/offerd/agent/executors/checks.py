"""Checks and health checks of the tasks that the agent runs itself.

A check only reports, and only a change. A health check reports each failure and the first success after one, and has
the task killed after enough failures in a row. What was last reported is read from the task's latest status, so a
restart of the agent repeats nothing; it does start the count of failures anew.
"""

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from offerd.agent import updates
from offerd.agent.executors import runs, terminations
from offerd.agent.executors.environment import exec_spec
from offerd.agent.host import ProcessReport
from offerd.agent.probing import Endpoint, blank_check_status, target_of
from offerd.agent.state import budgets
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Executor, KillCause, Reason
from offerd.model.parsers import format_duration
from offerd.model.services import Timer
from offerd.wire.proto import mesos_pb2 as pb

MIN_INTERVAL_SECONDS = 0.05
MAX_PENDING_RESULTS = 100  # Past this many unacknowledged updates, a task's results are not reported.
# The checks of one framework take turns, so that they cannot keep the agent and its supervisor from other work.
MAX_PROBES_PER_SECOND = 200
MAX_COMMANDS_PER_SECOND = 50
_SHOWN_LENGTH = 200


def declared_by(task: pb.TaskInfo) -> bytes:
    declared = {field.name: value for field, value in task.ListFields() if field.name in ("check", "health_check")}
    return pb.TaskInfo(**declared).SerializePartialToString()


def start(agent: Agent, executor: Executor, on_unhealthy: Callable[[KillCause], object]) -> None:
    declared = pb.TaskInfo.FromString(executor.checks)
    if declared.HasField("check"):
        executor.checkers.append(_Check(agent, executor, declared.check))
    if declared.HasField("health_check"):
        executor.checkers.append(_HealthCheck(agent, executor, declared.health_check, on_unhealthy))


class _Checker(ABC):
    """Waits, probes, and waits again. A result is an exit code, an HTTP status, 0 for a connection, or an error."""

    def __init__(self, agent: Agent, executor: Executor, spec: pb.HealthCheck | pb.CheckInfo) -> None:
        self._agent, self._executor = agent, executor
        [self._task] = executor.tasks.values()
        self._target = target_of(spec)
        self._interval, self._timeout = max(spec.interval_seconds, MIN_INTERVAL_SECONDS), spec.timeout_seconds
        self._round = 0  # The result of an earlier round is late, and does not count.
        self._exec_key = ""
        self._waits: list[Timer] = [agent.clock.call_later(spec.delay_seconds, self._take_turn)]

    def cancel(self) -> None:
        self._round += 1
        while self._waits:
            self._waits.pop().cancel()
        if self._exec_key in self._agent.execs:
            self._agent.host.signal(self._exec_key, int(signal.SIGKILL))

    def _take_turn(self) -> None:
        framework, clock = self._executor.framework, self._agent.clock
        rate = MAX_PROBES_PER_SECOND if isinstance(self._target, Endpoint) else MAX_COMMANDS_PER_SECOND
        wait = max(0, framework.next_check_at - (now := clock.monotonic()))
        framework.next_check_at = now + wait + 1 / rate
        if wait:
            self._waits.append(clock.call_later(wait, self._probe))
        else:
            self._probe()

    def _probe(self) -> None:
        agent, conclude = self._agent, partial(self._conclude, self._round)
        if self._timeout:
            late = f"timed out after {format_duration(self._timeout)}"
            self._waits.append(agent.clock.call_later(self._timeout, partial(conclude, timed_out=True), late))
        if isinstance(self._target, Endpoint):
            self._waits.append(agent.prober.probe(self._target._replace(container_id=self._executor.name), conclude))
        elif self._target is not None:
            command = exec_spec(agent, self._executor, self._target)
            self._exec_key = runs.start_exec(agent, self._executor, command, partial(_on_process, conclude))

    def _conclude(self, number: int, result: int | str, *, timed_out: bool = False) -> None:
        if number == self._round:
            self.cancel()
            self._waits.append(self._agent.clock.call_later(self._interval, self._take_turn))
            self._on_result(result, pb.TaskStatus.FromString(self._task.statuses[-1]), timed_out=timed_out)

    @abstractmethod
    def _on_result(self, result: int | str, last: pb.TaskStatus, *, timed_out: bool) -> None: ...

    def _report(self, reason: Reason, status: pb.TaskStatus, message: str = "") -> None:
        """Send an update, which carries the latest results of both the check and the health check."""
        agent, task = self._agent, self._task
        has_room = len(task.pending) < MAX_PENDING_RESULTS and budgets.has_room(agent, task.framework)
        if has_room and budgets.may_store(agent, task, len(message)):
            found = {field.name: it for field, it in status.ListFields() if field.name in ("healthy", "check_status")}
            details = pb.TaskStatus(**found).SerializePartialToString()
            updates.generate(agent, task, task.state, reason, message, details, as_executor=True)


def _on_process(conclude: Callable[[int | str], object], report: ProcessReport) -> None:
    if report.running:
        return
    if (code := terminations.exit_code(report.status)) is not None:
        conclude(code)
    else:
        conclude(report.error if report.status is None or report.error else terminations.describe_status(report.status))


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_LENGTH else text[: _SHOWN_LENGTH - 3] + "..."


class _Check(_Checker):
    def _on_result(self, result: int | str, last: pb.TaskStatus, *, timed_out: bool) -> None:
        found = blank_check_status(pb.TaskInfo.FromString(self._executor.checks).check).check_status
        if found.type == pb.CheckInfo.TCP and not timed_out:
            found.tcp.succeeded = isinstance(result, int)
        elif found.type == pb.CheckInfo.HTTP and isinstance(result, int):
            found.http.status_code = result
        elif isinstance(result, int):
            found.command.exit_code = result
        if found != last.check_status:
            last.check_status.CopyFrom(found)
            self._report(pb.TaskStatus.REASON_TASK_CHECK_STATUS_UPDATED, last)


class _HealthCheck(_Checker):
    def __init__(
        self, agent: Agent, executor: Executor, spec: pb.HealthCheck, on_unhealthy: Callable[[KillCause], object]
    ) -> None:
        super().__init__(agent, executor, spec)
        self._grace_ends_at = agent.clock.monotonic() + spec.grace_period_seconds
        self._failures, self._fatal_failures = 0, spec.consecutive_failures
        self._on_unhealthy = on_unhealthy

    def _on_result(self, result: int | str, last: pb.TaskStatus, *, timed_out: bool) -> None:
        is_http = isinstance(self._target, Endpoint) and self._target.scheme != "tcp"
        healthy = result in range(HTTPStatus.OK, HTTPStatus.BAD_REQUEST) if is_http else result == 0
        is_starting = not last.HasField("healthy") and self._agent.clock.monotonic() < self._grace_ends_at
        if not healthy and is_starting:
            return
        self._failures = 0 if healthy else self._failures + 1
        if healthy and last.healthy:
            return
        last.healthy, reason = healthy, pb.TaskStatus.REASON_TASK_HEALTH_CHECK_STATUS_UPDATED
        failure = "" if healthy else self._describe(result)
        self._report(reason, last, failure and f"Health check failed: {failure}")
        if not healthy and self._failures >= self._fatal_failures:
            how_often = "its health check" if self._failures == 1 else f"{self._failures} health checks in a row"
            self._on_unhealthy(KillCause(f"it failed {how_often}: {failure}", reason))

    def _describe(self, result: int | str) -> str:
        """Describe a failed probe. A command's text is not shown, since it may hold a secret."""
        is_command = not isinstance(self._target, Endpoint)
        if isinstance(result, int):
            result = f"exited with status {result}" if is_command else f"HTTP status {result}"
        return f"{'the command' if is_command else _shortened(str(self._target))}: {_shortened(result)}"
