"""Tasks note their own start and end in a file, which is then compared with what the jobs framework has recorded."""

import contextlib
import itertools
import time
from collections import Counter

import psutil

from harness.jobs import Jobs, framework_of
from harness.messages import ident
from harness.waiting import eventually
from offerd.runtime.supervisor.stopping import end_all_tasks

FAULTS = ("framework", "leader", "agent")
LONGEST_OUTAGE_SECONDS = 1.0


class ExactlyOnce:
    def __init__(self, cluster, masters, agents, rng, report=lambda line: None):
        self._directory, self._masters, self._agents = cluster.directory, masters, agents
        self._rng, self._report, self._jobs = rng, report, Jobs(*masters)

    def under_kills(self, tasks, rounds):
        """Each round submits its share of the tasks, and kills a daemon while they run. No agent is lost."""
        count, submitted = tasks // rounds, []
        for fault in itertools.islice(itertools.cycle(FAULTS), rounds):
            submitted.append(job := self._submit(count, "sleep 0.05"))
            self._await_starts(job, self._rng.randrange(1, count // 2))
            self._report(f"Killing {self._kill(fault)} with {len(self._noted(job, 'start'))} of {count} tasks begun")
        for job in submitted:
            assert self._jobs.wait(job)["succeeded"] == count
            once = dict.fromkeys(range(count), 1)
            for what in ("start", "end"):
                assert Counter(index for index, _ in self._noted(job, what)) == once, f"the {what}s of job {job}"
            attempts = self._check_records(job, count)
            assert {it["state"] for it in attempts} <= {"succeeded", "lost"}  # A launch can die with a daemon.
        assert list(self._jobs.states()) == submitted[::-1]  # No submission that was repeated has made a second job.

    def with_a_lost_agent(self, count):
        """One machine fails for good, while its tasks wait for a file."""
        go = self._directory / "go"
        job = self._submit(count, f"until [ -e {go} ]; do sleep 0.1; done")
        self._await_starts(job, count)
        eventually(lambda: all(it["started"] for it in self._jobs.attempts(job)))
        victim = next(it for it in self._agents if it.id == self._jobs.attempts(job)[0]["agent_id"])
        there = {it["task_id"] for it in self._jobs.attempts(job) if it["agent_id"] == victim.id}
        victim.kill()
        end_all_tasks(victim.log.with_suffix(""))
        assert self._leader().post("MARK_AGENT_GONE", agent_id=ident(victim.id)) == 200
        go.touch()
        assert self._jobs.wait(job)["succeeded"] == count
        assert there and {it["task_id"] for it in self._check_records(job, count) if it["state"] == "lost"} == there
        self._report(f"The {len(there)} tasks of a lost agent were recorded as lost, and ran again")

    def _check_records(self, job, count):
        attempts = self._jobs.attempts(job)
        succeeded = sorted((it["index"], it["number"]) for it in attempts if it["state"] == "succeeded")
        assert succeeded == sorted(self._noted(job, "end"))
        assert [index for index, _ in succeeded] == list(range(count))
        assert set(self._noted(job, "start")) <= {(it["index"], it["number"]) for it in attempts}
        return attempts

    def _submit(self, count, work, **settings):
        note = f'echo "$OFFERD_TASK_INDEX $OFFERD_TASK_ATTEMPT" >> {self._directory}/$OFFERD_JOB_ID'
        return self._jobs.submit(f"{note}.start; {work}; {note}.end", count=count, cpus=1, **settings)

    def _noted(self, job, what):
        with contextlib.suppress(FileNotFoundError):
            return [tuple(map(int, it.split())) for it in (self._directory / f"{job}.{what}").read_text().splitlines()]
        return []

    def _await_starts(self, job, count):
        eventually(lambda: len(self._noted(job, "start")) >= count, 180, lambda: str(self._jobs.get("/job", name=job)))

    def _leader(self):
        return eventually(lambda: next(filter(framework_of, self._masters), None))

    def _kill(self, fault):
        if fault == "framework":
            with contextlib.suppress(psutil.NoSuchProcess):
                eventually(lambda: framework_of(self._leader())).kill()
            return "the jobs framework"
        victim = self._leader() if fault == "leader" else self._rng.choice(self._agents)
        victim.kill()
        time.sleep(self._rng.uniform(0, LONGEST_OUTAGE_SECONDS))
        victim.spawn()
        victim.wait_until_serving()
        return victim.log.stem
