"""The test in which Jepsen found that Chronos's runs never came after a partition, with failovers at the due second.

Each run notes the time for which it was due. Every due time must have one run, or be recorded as missed, and the
schedules must be on time again after each fault.
"""

import itertools
import time
from collections import Counter
from datetime import UTC, datetime

from harness.jobs import Jobs, framework_of
from harness.waiting import eventually

PERIODS = (3, 4, 7)  # In seconds. There is a schedule with each.
LONGEST_FAULT_SECONDS = 10
RECOVERY_SECONDS = 90
FAULTS = (
    ("partition", "leader"),
    ("kill", "leader"),
    ("partition", "ZooKeeper"),
    ("pause", "leader"),
    ("partition", "standby"),
    ("partition", "agent"),
)


class Schedules:
    def __init__(self, testbed, rng, report):
        self._testbed, self._rng, self._report = testbed, rng, report
        self._jobs, self._start = Jobs(*testbed.masters, patience=RECOVERY_SECONDS), int(time.time())
        self._file = testbed.directory / "runs"

    def run(self, faults):
        self._file.touch()
        self._jobs.post("/apply", manifest={"job": {f"every-{it}": self._definition(it) for it in PERIODS}})
        first = int(time.time()) + 1
        self._recover()
        for fault, kind in itertools.islice(itertools.cycle(FAULTS), faults):
            victim, seconds = self._choose(kind), self._rng.uniform(1, LONGEST_FAULT_SECONDS)
            # A run is stored and launched within some milliseconds of its due second.
            time.sleep((self._start - time.time()) % PERIODS[0] + self._rng.uniform(0, 0.02))
            with getattr(self._testbed, fault)(victim, self._rng) as how:
                time.sleep(seconds)
            self._report(f"{fault} {kind}{how} for {seconds:.1f} s; on time again {self._recover():.1f} s later")
        last = int(time.time())
        self._recover()
        for period in PERIODS:
            self._jobs.post("/remove", name=f"every-{period}")
        eventually(lambda: not {"waiting", "running"} & set(self._jobs.states().values()), RECOVERY_SECONDS)
        for period in PERIODS:
            self._check(period, [it for it in range(self._start, last, period) if it >= first])

    def _definition(self, period):
        return {
            "command": ["sh", "-c", f'echo "{period} $OFFERD_SCHEDULED_TIME $OFFERD_TASK_ATTEMPT" >> {self._file}'],
            "schedule": f"@every {period}s",
            "start": datetime.fromtimestamp(self._start, UTC).isoformat(),
            "overlap": True,
            "cpus": 0.1,
        }

    def _check(self, period, due_times):
        runs = sorted(
            (it for it in self._jobs.get(limit=10_000)["items"] if it["schedule"] == f"every-{period}"),
            key=lambda it: it["due"],
        )
        made = {round(it["due"]): it for it in runs if it["state"] != "missed"}
        assert len({it["due"] for it in runs}) == len(runs), "a due time has two runs"
        # One record stands for all that were missed, up to the next run.
        gaps = [(it["due"], after["due"]) for it, after in itertools.pairwise(runs) if it["state"] == "missed"]
        for due in due_times:
            assert due in made or any(first <= due < end for first, end in gaps), f"{period} s: no word of {due}"
        noted = Counter((due, number) for each, due, number in self._noted() if each == period)
        assert set(noted.values()) == {1}, "an attempt has run twice"
        assert {due for due, _ in noted} == made.keys()
        repeated = 0
        for due, run in made.items():
            assert run["state"] == "succeeded", run
            attempts = self._jobs.attempts(run["id"])
            numbers = {number for each, number in noted if each == due}
            assert numbers <= {it["number"] for it in attempts}
            repeated += len(numbers) > 1
        self._report(
            f"Every {period} s: of {len(due_times)} due times, {len(set(due_times) - made.keys())} were recorded as "
            f"missed and the others ran. {repeated} ran again after the loss of an agent."
        )

    def _noted(self):
        return [tuple(map(int, line.split())) for line in self._file.read_text().splitlines()]

    def _recover(self):
        """Wait until each schedule has made a run that was due from now on, and return how soon the first was due."""
        now = time.time()

        def first_runs():
            return {period: due for period, due, _ in reversed(self._noted()) if due >= now}

        eventually(lambda: len(first_runs()) == len(PERIODS), RECOVERY_SECONDS, lambda: "runs have stopped coming")
        return min(first_runs().values()) - now

    def _choose(self, kind):
        testbed = self._testbed
        leader = eventually(lambda: next(filter(framework_of, testbed.masters), None), RECOVERY_SECONDS)
        standbys = [it for it in testbed.masters if it is not leader]
        choices = {"leader": [leader], "standby": standbys, "agent": testbed.agents, "ZooKeeper": [testbed.zookeeper]}
        return self._rng.choice(choices[kind])
