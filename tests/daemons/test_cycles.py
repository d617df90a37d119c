"""What has ended leaves no reference cycle in a daemon, and a cycle that is left all the same is freed in time."""

import itertools
import json
import signal
import subprocess
import sys

import psutil
import pytest

from harness import wire
from harness.messages import cpus, create, destroy, disk, dynamic, ident, mem, reserve, volume, window
from harness.waiting import becomes, eventually
from offerd.daemons.garbage import (
    GROWTH,
    GROWTH_WITH_MANY_RECORDS,
    LONGEST_INTERVAL_SECONDS,
    LONGEST_WAIT_FOR_IDLE_SECONDS,
    MANY_RECORDS,
    MAX_CPU_SHARE,
    SETTLING_SECONDS,
    Schedule,
    release_free_memory,
)

# On SIGUSR2 it reports the objects that only the collector, which is otherwise off, could have freed.
REPORTING = """
import collections, gc, json, os, signal, sys
from offerd.cli import main
from offerd.daemons import garbage

def report(*_):
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    kinds = collections.Counter(f"{type(it).__module__}.{type(it).__qualname__}" for it in gc.garbage)
    gc.garbage.clear()
    gc.set_debug(0)
    gc.collect()
    os.write(2, b"cycles %b\\n" % json.dumps(kinds).encode())

garbage.freeze_survivors, garbage.CHECK_SECONDS = gc.disable, 3600
signal.signal(signal.SIGUSR2, report)
sys.exit(main())
"""
LEAKING = """
import gc, sys, weakref
from offerd.cli import main
from offerd.daemons import garbage, shell

class Cycle: pass

def leak():
    cycle = Cycle()
    cycle.itself, cycle.ballast = cycle, b"x" * (50 << 20)
    weakref.finalize(cycle, print, "the cycle is freed", flush=True).atexit = False
    gc.collect(0)

async def serve(self, *arguments, serve=shell.Shell.serve):
    self.loop.call_later(0.01, leak)
    await serve(self, *arguments)

shell.Shell.serve, garbage.CHECK_SECONDS, garbage.SETTLING_SECONDS = serve, 0.1, 0.2
sys.exit(main())
"""


def cycles(daemon):
    def reports():
        return [line for line in daemon.log.read_text().splitlines() if line.startswith("cycles ")]

    before = len(reports())
    daemon.process.send_signal(signal.SIGUSR2)
    daemon.post("GET_HEALTH")  # The handler runs when the daemon next runs Python code.
    return json.loads(eventually(lambda: reports()[before:])[0].removeprefix("cycles "))


def live_and_end(cluster, agent, number):
    """One life of each kind of long-lived object."""
    master, role, watcher = cluster.master, f"team/role{number}", cluster.watch()
    assert (master.set_quota(role, limits={"cpus": 30}), master.set_weights({role: 2})) == (200, 200)
    framework = cluster.subscribe(role, checkpoint=True, failover_timeout=600, capabilities=["PARTITION_AWARE"])
    ours = dynamic(role)
    rows = volume("rows", 8, ours)
    framework.accept(framework.offers(agent, disk=8), reserve(disk(8, ours), id="r"), create(rows))
    framework.acknowledge_operation(framework.operation_update("r"))
    task = {"name": "c", "task_id": ident("c"), "agent_id": ident(agent.id), "resources": [cpus(1), mem(32), rows]}
    check = {"type": "COMMAND", "command": {"value": "true"}, "delay_seconds": 0}
    framework.launch(agent, task | {"command": {"value": "sleep 600"}, "health_check": check})
    framework.update("c", healthy=True)
    framework.run(agent, "custom")
    framework = cluster.resubscribe(framework)
    framework.kill("c")
    framework.update("c", state="TASK_KILLED")
    eventually(lambda: any("persistence" in it.get("disk", {}) for it in framework.offered(agent)))
    framework.accept(framework.held(agent), destroy(rows))

    passing = cluster.add_agent(command=cluster.command)
    framework.run(passing, "lost")
    assert master.schedule_maintenance(window(passing)) == 200
    framework.take("INVERSE_OFFERS")
    assert master.schedule_maintenance() == 200
    passing.kill()
    assert master.post("MARK_AGENT_GONE", agent_id=ident(passing.id)) == 200

    for daemon in (master, agent):
        for path in ("/state", "/metrics", "/metrics/snapshot", "/nothing"):
            daemon.request("GET", path)
            wire.send(daemon.port, "GET", path, None, None, None).close()
        daemon.query("GET_STATE")
        assert daemon.post("NO_SUCH_CALL") in (400, 501)
    framework.call("TEARDOWN")
    watcher.close()
    becomes(lambda: agent.query("GET_EXECUTORS")["executors"], [])
    assert master.unreserve(agent, disk(8, ours)) == 202
    assert (master.set_quota(role), master.set_weights({role: 1})) == (200, 200)


def test_what_has_ended_leaves_no_cycle(cluster):
    command = [sys.executable, "-c", REPORTING]
    master = cluster.start_master(command=command, max_completed_frameworks=1)
    agent = cluster.add_agent(command=command, max_completed_executors_per_framework=1)
    live_and_end(cluster, agent, 0)
    assert cycles(master) and cycles(agent)  # Imports and first uses leave some, which shows that they are seen.
    for number in (1, 2):
        live_and_end(cluster, agent, number)
    assert (cycles(master), cycles(agent)) == ({}, {})


def test_a_frozen_cycle_is_freed(cluster):
    master = cluster.start_master(command=[sys.executable, "-c", LEAKING])
    eventually(lambda: "the cycle is freed" in master.log.read_text())


def test_free_pages_between_blocks_in_use_go_back_to_the_system():
    blocks = [b"%40000d" % it for it in range(1000)]
    blocks = blocks[9::10]
    before = psutil.Process().memory_info().rss
    release_free_memory()
    assert before - psutil.Process().memory_info().rss > 20_000_000


@pytest.mark.parametrize("is_reusing", [True, False])
def test_large_blocks_go_back_to_the_system_at_once_unless_they_are_reused(is_reusing):
    program = f"""
import psutil
from offerd.daemons.garbage import reuse_large_blocks
reuse_large_blocks({is_reusing})
large, lasting = zip(*((b"%1000000d" % it, b"%40000d" % it) for it in range(30)))
before = psutil.Process().memory_info().rss
del large
print(before - psutil.Process().memory_info().rss)
"""
    freed = int(subprocess.check_output([sys.executable, "-c", program]))
    assert freed == pytest.approx(0 if is_reusing else 30_000_000, abs=5_000_000)


def test_a_full_collection_waits_for_growth_and_an_idle_moment_but_not_for_ever():
    schedule, grown = Schedule(0, 1000), 1000 * GROWTH
    assert not schedule.is_time(10, grown - 1, is_idle=True)
    assert not schedule.is_time(20, grown, is_idle=False)
    assert not schedule.is_time(30, grown, is_idle=True)
    assert not schedule.is_time(20 + SETTLING_SECONDS, grown, is_idle=False)
    assert schedule.is_time(20 + SETTLING_SECONDS, grown, is_idle=True)
    assert schedule.is_time(20 + LONGEST_WAIT_FOR_IDLE_SECONDS, grown, is_idle=False)

    schedule.collected(1000, 1000, took=1)
    assert not schedule.is_time(999 + 1 / MAX_CPU_SHARE, 10 * grown, is_idle=True)
    assert not schedule.is_time(999 + LONGEST_INTERVAL_SECONDS, 1000, is_idle=True)
    schedule.is_time(1000 + LONGEST_INTERVAL_SECONDS, 1000, is_idle=True)
    assert schedule.is_time(1000 + LONGEST_INTERVAL_SECONDS + SETTLING_SECONDS, 1000, is_idle=True)


def test_records_explain_their_memory_and_many_are_stopped_only_for_a_large_leak():
    def is_ever_time(size, records):
        return any(schedule.is_time(next(days), size, is_idle=True, records=records) for _ in range(2))

    schedule, days, many = Schedule(0, 1000), itertools.count(0, 2 * LONGEST_INTERVAL_SECONDS), 2 * MANY_RECORDS
    assert not is_ever_time(10_000, many)
    assert not is_ever_time(30_000, 3 * many)
    assert not is_ever_time(30_000 * GROWTH_WITH_MANY_RECORDS - 1, 3 * many)
    assert is_ever_time(30_000 * GROWTH_WITH_MANY_RECORDS, 3 * many)
