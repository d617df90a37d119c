"""Injects one fault after another into a cluster, and checks after each that every agent finishes new work."""

import argparse
import asyncio
import contextlib
import itertools
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from yarl import URL

from offerd.client import Operator
from offerd.client.connection.http import Http
from offerd.client.racing import race
from offerd.model.errors import UnavailableError

from . import checks
from .daemons import AGENTS, Testbed
from .work import Work

LONGEST_FAULT_SECONDS = 4  # Twice the timeouts, so that about half of the faults outlast them.
RECOVERY_TIMEOUT = 60
FAULTS = list(itertools.product(["kill", "pause", "partition"], ["leader", "leader", "agent", "standby", "ZooKeeper"]))


class Run:
    def __init__(self, testbed, http, operator, seed):
        self._testbed, self._http, self._operator, self._rng = testbed, http, operator, random.Random(seed)
        self.work = Work(http, operator, testbed.directory, random.Random(seed))

    async def __call__(self, faults):
        await self._until(self._all_serve, "the daemons do not start")
        await self._until(self._has_leader, "no master is elected")
        await race(self._inject(faults), self.work.subscription.run(10 * RECOVERY_TIMEOUT), self.work.keep_operating())

    async def _inject(self, faults):
        await self._recover()
        rounds = (self._rng.sample(FAULTS, len(FAULTS)) for _ in itertools.count())
        delays = []
        for number, (fault, kind) in zip(range(1, faults + 1), itertools.chain.from_iterable(rounds), strict=False):
            victim, seconds = await self._choose(kind), self._rng.uniform(0.1, LONGEST_FAULT_SECONDS)
            with getattr(self._testbed, fault)(victim, self._rng) as how:
                name = f"{fault} {kind} ({victim.log.stem}){how} for {seconds:.1f} s"
                print(f"{time.strftime('%X', time.gmtime())} {number:3} {name}", end="", flush=True)
                await asyncio.sleep(seconds)
            delays.append(await self._recover())
            print(f"; all at work {delays[-1]:.1f} s later", flush=True)
        await self._finish()
        print(
            f"Survived {faults} faults, with {len(self._records()['end'])} tasks, {len(self.work.weights)} weights, "
            f"{len(self.work.quotas)} quotas and {len(self.work.reservations)} reservations. From the end of a fault "
            f"to a finished task on every agent: median {statistics.median(delays):.1f} s, most {max(delays):.1f} s."
        )

    async def _choose(self, kind):
        testbed, leader = self._testbed, await self._until(self._has_leader, "no master is elected")
        choices = {
            "leader": [it for it in testbed.masters if it.flags["ip"] == leader.host],
            "standby": [it for it in testbed.masters if it.flags["ip"] != leader.host],
            "agent": testbed.agents,
            "ZooKeeper": [testbed.zookeeper],
        }
        return choices[kind][int(self._rng.random() * len(choices[kind]))]

    async def _recover(self):
        async def all_have_worked():
            return len(self.work.finished_on[self.work.epoch]) == AGENTS

        began = time.monotonic()
        self.work.next_epoch()
        await self._until(self._all_serve, "a daemon does not answer")
        await self._until(all_have_worked, "work has not resumed on every agent")
        require_none(checks.safety_violations(self._records(), self.work))
        return time.monotonic() - began

    async def _finish(self):
        async def all_have_ended():
            return not any(checks.unfinished_tasks(self._records(), self.work))

        self.work.launching = False
        (self._testbed.directory / "stop").touch()
        with contextlib.suppress(AssertionError):
            await self._until(all_have_ended, "")
        records = self._records()
        require_none([*checks.safety_violations(records, self.work), *checks.unfinished_tasks(records, self.work)])
        require_none([it async for it in checks.lost_changes(self._operator, self.work)])
        require_none(checks.logged_errors(self._testbed.host_of))

    async def _all_serve(self):
        """Each master leads or redirects to one that does, so none is without ZooKeeper."""
        for daemon in self._testbed.masters + self._testbed.agents:
            url = URL.build(scheme="http", host=daemon.flags["ip"], port=daemon.port)
            await self._http.fetch(url / ("weights" if daemon.mode == "master" else "health"), headers={})
        return True

    async def _has_leader(self):
        return await self._operator.leader.url()

    async def _until(self, probe, message):
        deadline = time.monotonic() + RECOVERY_TIMEOUT
        while time.monotonic() < deadline:
            require_none(checks.exited_daemons(self._testbed.host_of))
            with contextlib.suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(1):
                    if result := await probe():
                        return result
            await asyncio.sleep(0.05)
        raise AssertionError(message)

    def _records(self):
        return checks.read_records(self._testbed.directory)


def require_none(violations):
    if violations := list(violations):
        raise AssertionError("\n".join(violations[:20]))


async def run(directory, options):
    with contextlib.closing(Testbed(directory)) as testbed:
        for daemon in testbed.host_of:
            daemon.spawn()
        async with Http("daemon") as http, Operator(testbed.url) as operator:
            await Run(testbed, http, operator, options.seed)(options.faults)


def main():
    parser = argparse.ArgumentParser("scripts/fault-run", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="chooses the faults")
    options, directory = parser.parse_args(), Path(tempfile.mkdtemp(prefix="offerd-faults-"))
    print(f"Seed {options.seed}, in {directory}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the daemons are stopped.
    try:
        asyncio.run(run(directory, options))
    except AssertionError as failure:
        sys.exit(f"\nFAILED with seed {options.seed}; the logs are in {directory}\n{failure}")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
