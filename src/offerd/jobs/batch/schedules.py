"""The jobs that files define, and their runs: by a schedule, after other definitions' runs, or once.

A run is an ordinary job. It is stored in the same commit as the definition's next due time, so no crash can repeat it
or lose it. The runs of the definitions that come after it are submitted with it, and wait for it as dependencies.
"""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import islice, takewhile
from typing import Any

import msgspec
import structlog

from offerd.client.jobs.definitions import BatchJob, JobDefinition
from offerd.client.jobs.timetable import Timetable, zone_named
from offerd.jobs.batch.queue import JobQueue
from offerd.jobs.state.state import State
from offerd.jobs.state.stored import StoredDefinition, StoredJob, Submitter, Table, read_settings
from offerd.model.errors import ConflictError, InvalidError, UnavailableError
from offerd.model.listings.jobs import JobState
from offerd.model.services import Timer

RUNS_KEPT = 20
LATE_SECONDS = 60.0  # A run that is later than this was missed.
LONGEST_SLEEP_SECONDS = 60.0  # The time of day can jump, and timers do not follow it.
MOST_COUNTED = 1000  # Missed runs are counted up to this many.
MOST_COUNTED_OF_MAX_RUNS = 100_000  # The same, where the count decides when the schedule ends.

_TIMING = ("schedule", "timezone", "start", "max_runs")

log = structlog.get_logger()


class Definition:
    def __init__(self, name: str, stored: StoredDefinition) -> None:
        self.name, self.stored = name, stored
        self.settings, self.problem = read_settings(JobDefinition, stored.settings)  # With a problem, it never runs.
        self.timer: Timer | None = None

    @cached_property
    def timetable(self) -> Timetable:
        return self.settings.timetable(self.stored.applied)

    def due_after(self, time: float) -> float | None:
        stored, settings = self.stored, self.settings
        is_over = settings.max_runs and stored.scheduled_runs >= settings.max_runs
        if is_over or stored.is_paused or self.problem or not settings.schedule:
            return None
        return next(self.timetable.after(time), None)

    def next_runs(self) -> Iterator[float]:
        if (due := self.stored.next_due) is not None and not self.problem:
            yield due
            most = self.settings.max_runs
            yield from islice(self.timetable.after(due), most and most - self.stored.scheduled_runs - 1)


class Schedules:
    def __init__(self, state: State, queue: JobQueue, last_runs: set[int]) -> None:
        """This keeps `last_runs` up to date. The queue must not forget those jobs, since later runs depend on them."""
        self._state, self._queue, self._last_runs = state, queue, last_runs
        self._table = Table(state.store, "definitions", StoredDefinition)
        self.by_name = {
            name: Definition(name, it) for name, it in self._table.load() if it.framework in state.frameworks
        }
        last_runs.update(it.stored.last_run for it in self.by_name.values())
        self._link()

    def resume(self) -> None:
        for definition in map(self.by_name.__getitem__, self._order):
            if definition.problem:
                log.error("a job's definition does not run", name=definition.name, cause=definition.problem)
            else:  # Counting what an outage has missed takes a while, so each definition has a turn of its own.
                definition.timer = self._state.clock.call_later(0, self._check_time, definition)

    def check(self, given: Mapping[str, JobDefinition], user: str) -> None:
        """Raise unless the definitions, together with those that exist, depend on each other soundly."""
        for name, settings in given.items():
            for parent in settings.after:
                known = self.by_name.get(parent)
                if parent not in given and not (known and self.submitter_of(known).owner.name == user):
                    raise InvalidError(
                        f"job.{name}.after: {user} defines no job {parent!r}. Define it, or take it out."
                    )
        graph = {name: it.settings.after for name, it in self.by_name.items()}
        try:
            TopologicalSorter(graph | {name: it.after for name, it in given.items()}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            raise InvalidError(
                f"job.{next(it for it in cycle if it in given)}.after: Jobs come after each other in a cycle: "
                f"{' after '.join(cycle[:20])}. Take one `after` out."
            ) from None

    def define(self, changed: Mapping[str, tuple[JobDefinition, Submitter]]) -> dict[str, StoredJob]:
        """Store the definitions, and run those that no schedule will. Returns the runs, by name."""
        for name, (settings, submitter) in changed.items():
            self._define(name, settings, submitter)
        self._link()
        runs = self._follow({}, once=changed.keys() - self._recurring)
        for name in changed:
            self._check_time(self.by_name[name])
        return runs

    def trigger(self, definition: Definition) -> StoredJob:
        if definition.problem:
            raise ConflictError(f"{definition.problem} Mend the file of {definition.name!r}, and apply it.")
        if last := self._overlapped(definition):
            raise ConflictError(
                f"The last run of {definition.name!r}, job {last.id}, has not ended. "
                "Wait for it, cancel it, or set overlap = true."
            )
        self._queue.check_room(self.submitter_of(definition).owner.name)
        run = self._run(definition)
        self._follow({definition.name: run})
        return run

    def set_paused(self, definition: Definition, is_paused: bool) -> None:
        """What falls due during a pause is neither run later nor recorded."""
        if (stored := definition.stored).is_paused != is_paused:
            stored.is_paused = is_paused
            stored.next_due = definition.due_after(self._state.clock.time())
            self._table.put(definition.name, stored)
            self._check_time(definition)

    def remove(self, definition: Definition) -> None:
        if children := self._children.get(definition.name):
            raise ConflictError(f"Job {children[0]!r} comes after {definition.name!r}. Remove that one first.")
        if definition.timer:
            definition.timer.cancel()
        del self.by_name[definition.name]
        self._table.delete(definition.name)
        self._last_runs.discard(definition.stored.last_run)
        del self._order[definition.name]
        self._recurring.discard(definition.name)
        for parent in filter(self._children.__contains__, definition.settings.after):
            if others := [it for it in self._children.pop(parent) if it != definition.name]:
                self._children[parent] = others

    def submitter_of(self, definition: Definition) -> Submitter:
        return self._state.frameworks[definition.stored.framework].submitter

    def _define(self, name: str, settings: JobDefinition, submitter: Submitter) -> None:
        old, now = self.by_name.get(name), self._state.clock.time()
        framework, raw = self._state.framework_of(submitter).number, msgspec.Raw(msgspec.json.encode(settings))
        stored = old.stored if old else StoredDefinition(framework, raw, now)
        stored.framework, stored.settings = framework, raw
        stored.new_runs = {parent: run for parent, run in stored.new_runs.items() if parent in settings.after}
        definition = self.by_name[name] = Definition(name, stored)
        was_paused = stored.is_paused
        if not old or old.settings.paused != settings.paused:
            stored.is_paused = settings.paused
        is_new = not old or old.problem or any(getattr(old.settings, it) != getattr(settings, it) for it in _TIMING)
        if is_new:
            stored.applied, stored.scheduled_runs = now, 0
        if is_new or stored.is_paused != was_paused:
            stored.next_due = definition.due_after(now)
        if old and old.timer:
            old.timer.cancel()
        self._table.put(name, stored)

    def _link(self) -> None:
        """Work out which definitions follow which, and which go back to a schedule and so recur."""
        known = self.by_name  # A parent is missing only if its record cannot be read.
        graph = {name: [it for it in known[name].settings.after if it in known] for name in sorted(known)}
        self._order = {name: at for at, name in enumerate(TopologicalSorter(graph).static_order())}
        self._children: dict[str, list[str]] = {}
        self._recurring: set[str] = set()
        for name in self._order:
            for parent in graph[name]:
                self._children.setdefault(parent, []).append(name)
            if self.by_name[name].settings.schedule or self._recurring.intersection(graph[name]):
                self._recurring.add(name)

    def _check_time(self, definition: Definition) -> None:
        stored, now = definition.stored, self._state.clock.time()
        if definition.timer:
            definition.timer.cancel()
        if stored.next_due is not None and stored.next_due <= now:
            self._run_due(definition, stored.next_due, now)
        if stored.next_due is not None:
            seconds = min(stored.next_due - now, LONGEST_SLEEP_SECONDS)
            definition.timer = self._state.clock.call_later(max(seconds, 0.001), self._check_time, definition)

    def _run_due(self, definition: Definition, first: float, now: float) -> None:
        """Of all the runs that are due, at most the last is made. The others are recorded together as missed."""
        stored, settings = definition.stored, definition.settings
        most = MOST_COUNTED_OF_MAX_RUNS if settings.max_runs else MOST_COUNTED
        passed = list(islice(takewhile(lambda it: it <= now, definition.next_runs()), most + 1))
        last = passed[-1] if len(passed) <= most else definition.timetable.last_until(now)
        is_made = settings.catch_up or now - last <= LATE_SECONDS
        stored.scheduled_runs += len(passed)
        stored.next_due = definition.due_after(now)
        if missed := len(passed) - is_made:
            since = datetime.fromtimestamp(first, zone_named(settings.timezone)).isoformat(" ", "seconds")
            count = f"{missed:,}{' or more' * (len(passed) > most)} runs were" if missed > 1 else "This run was"
            reason = f"{count} due while no master was leading, from {since}."
            self._run(definition, due=first, state=JobState.MISSED, reason=reason)
        if is_made:
            self._follow({definition.name: self._run_or_skip(definition, self._overlapped(definition), due=last)})

    def _follow(self, runs: dict[str, StoredJob], once: Collection[str] = ()) -> dict[str, StoredJob]:
        """Run each definition whose parents have now run, and those in `once`. Returns `runs` with these added."""
        for name in self._with_followers([*runs, *once]):
            definition = self.by_name[name]
            stored, parents = definition.stored, definition.settings.after
            if definition.problem or stored.is_paused or not all(it in self.by_name for it in parents):
                continue
            new = {it: runs[it].id for it in parents if it in runs and runs[it].id == self.by_name[it].stored.last_run}
            if not (new or name in once):
                continue
            stored.new_runs |= new
            self._table.put(name, stored)
            # A parent that recurs must have run again. One that does not counts with its last run.
            last_runs = [self.by_name[it].stored.last_run for it in parents]
            if all(last_runs) and all(it in stored.new_runs for it in parents if it in self._recurring):
                runs[name] = self._run_after(definition, last_runs)
        return runs

    def _with_followers(self, names: list[str]) -> list[str]:
        """These definitions and all that come after them, parents first."""
        found = set(names)
        while names:
            names += (new := set(self._children.get(names.pop(), ())) - found)
            found |= new
        return sorted(found, key=self._order.__getitem__)

    def _run_after(self, definition: Definition, parents: list[int]) -> StoredJob:
        """The run waits for the one before it, which may well end before its parents do. Only one may wait so."""
        definition.stored.new_runs = {}
        last = self._overlapped(definition)
        obstacle = last if last and last.behind else None
        due = max((job.due or 0 for it in parents if (job := self._queue.by_id.get(it))), default=0) or None
        return self._run_or_skip(definition, obstacle, after=parents, behind=last.id if last else 0, due=due)

    def _run_or_skip(self, definition: Definition, obstacle: StoredJob | None, **fields: Any) -> StoredJob:
        try:
            self._queue.check_room(self.submitter_of(definition).owner.name)
        except UnavailableError as error:
            return self._run(definition, due=fields["due"], state=JobState.SKIPPED, reason=str(error))
        if obstacle:
            reason = f"The run before it, job {obstacle.id}, had not ended."
            return self._run(definition, due=fields["due"], state=JobState.SKIPPED, reason=reason)
        return self._run(definition, **fields)

    def _run(self, definition: Definition, **fields: Any) -> StoredJob:
        stored, name = definition.stored, definition.name
        settings = BatchJob(**{it: getattr(definition.settings, it) for it in BatchJob.__struct_fields__})
        run = self._queue.submit(self.submitter_of(definition), name, settings, definition=name, **fields)
        stored.runs = [run.id, *stored.runs[: RUNS_KEPT - 1]]
        if "state" not in fields or not stored.last_run:
            self._last_runs.discard(stored.last_run)
            self._last_runs.add(run.id)
            stored.last_run = run.id
        self._table.put(name, stored)
        return run

    def _overlapped(self, definition: Definition) -> StoredJob | None:
        """The latest run that has not ended, if another may not start beside it."""
        unended = (self._queue.unended.get(it) for it in (definition.stored.last_run, *definition.stored.runs))
        return None if definition.settings.overlap else next((it.stored for it in unended if it), None)
