"""Runs jobs on real daemons while they are killed, and schedules while they are cut off from each other."""

import argparse
import contextlib
import random
import shutil
import signal
import tempfile
from functools import partial
from pathlib import Path

from harness.cluster import Cluster

from ..fault_run.checks import exited_daemons
from ..fault_run.daemons import Testbed
from ..zookeeper import ElectedCluster, running
from .exactly_once import ExactlyOnce
from .schedules import Schedules

AGENTS = 3
report = partial(print, flush=True)


def one_master(directory, options):
    with contextlib.closing(Cluster(directory)) as cluster:
        _run_tasks(cluster, [cluster.start_master(jobs=True)], options)


def three_masters(directory, options):
    with (
        running(directory / "zookeeper") as server,
        contextlib.closing(ElectedCluster(directory, server, "/m")) as cluster,
    ):
        _run_tasks(cluster, [cluster.add_master(jobs=True, zk_session_timeout="4secs") for _ in range(3)], options)


def schedules(directory, options):
    with contextlib.closing(Testbed(directory)) as testbed:
        for master in testbed.masters:
            master.flags["jobs"] = True
        for daemon in testbed.host_of:
            daemon.spawn()
        Schedules(testbed, random.Random(options.seed), report).run(options.faults)
        _require_no_bug(testbed.masters + testbed.agents)


def _run_tasks(cluster, masters, options):
    agents = [cluster.add_agent() for _ in range(AGENTS)]
    run = ExactlyOnce(cluster, masters, agents, random.Random(options.seed), report)
    run.under_kills(options.tasks, options.faults)
    report(f"Each of {options.tasks // options.faults * options.faults:,} tasks ran exactly once")
    _require_no_bug(masters + agents)
    run.with_a_lost_agent(2 * AGENTS)


def _require_no_bug(daemons):
    assert not list(exited_daemons(daemons))
    assert not [it.log for it in daemons if "Traceback" in it.log.read_text()]


def main():
    parts = {it.__name__: it for it in (one_master, three_masters, schedules)}
    parser = argparse.ArgumentParser("scripts/jobs-fault-run", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=25, help="in each part")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="chooses the faults")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the daemons are stopped.
    for name in [options.only] if options.only else parts:
        directory = Path(tempfile.mkdtemp(prefix="offerd-jobs-faults-"))
        report(f"{name}, with seed {options.seed}, in {directory}")
        parts[name](directory, options)
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
