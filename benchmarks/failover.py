"""How soon offers resume when the leader is killed or stopped, and what a large registry in ZooKeeper costs."""

import argparse
import asyncio
import contextlib
import getpass
import random
import shlex
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from load.cluster import Cluster

# isort: split
from harness.cluster import OFFERD, DaemonProcess, claim_ports  # Importing `load` has put it on the path.
from offerd.client.connection.http import Http
from offerd.client.connection.leader import Leader
from offerd.client.racing import race
from offerd.client.scheduler.subscription import Subscription
from offerd.model.errors import UnavailableError
from offerd.store.zookeeper.address import SESSION_SECONDS
from offerd.wire.proto.mesos_pb2 import FrameworkInfo
from offerd.wire.proto.scheduler_pb2 import Call, Event

ZOOKEEPER = Path(__file__).resolve().parents[1] / "scripts" / "zookeeper"
SETTLE_SECONDS = 3  # How long the next standby runs before the signal, plus up to one renewal of the lease.
MOST_SECONDS = SESSION_SECONDS + 1
TICK_MILLISECONDS = 2000  # As in ZooKeeper's sample configuration. A session ends up to one tick late.


class Processes(contextlib.ExitStack):
    def __init__(self, directory: str) -> None:
        super().__init__()
        self.directory = directory

    def start(self, *command: object, **flags: object) -> DaemonProcess:
        log = Path(self.directory, "log")
        (daemon := DaemonProcess(list(map(str, command)), log, flags)).spawn()
        self.callback(daemon.terminate)  # An idle agent then takes its supervisor with it.
        return daemon

    def daemon(self, mode: str, **flags: object) -> DaemonProcess:
        return self.start(*OFFERD, mode, port=0, quiet=True, work_dir=tempfile.mkdtemp(dir=self.directory), **flags)


async def failovers(processes: Processes, url: str, rounds: int, real_agents: int) -> float:
    """Return the longest wait of a scheduler on the library's connection. Every timeout and backoff is the default."""
    offered = asyncio.Event()

    def on_event(event: Event) -> None:
        if event.type == Event.SUBSCRIBED:
            subscription.send(Call(type=Call.REVIVE))
        elif event.type == Event.OFFERS:
            offered.set()

    async def measure(leading: DaemonProcess) -> float:
        await offered.wait()
        for number in (signal.SIGTERM, signal.SIGKILL):
            delays = []
            for _ in range(rounds):
                standby = processes.daemon("master", zk=url)
                await asyncio.sleep(SETTLE_SECONDS + random.random())
                offered.clear()
                start = time.perf_counter()
                leading.signal(number)
                await offered.wait()
                delays.append(time.perf_counter() - start)
                leading = standby
            print(
                f"{number.name} to the next offer: median {statistics.median(delays):.2f} s, most {max(delays):.2f} s"
            )
        return max(delays)

    first = processes.daemon("master", zk=url)
    for _ in range(real_agents):
        processes.daemon("agent", master=url)
    info = FrameworkInfo(name="failover", user=getpass.getuser(), roles=["*"], failover_timeout=600)
    info.capabilities.add(type=FrameworkInfo.Capability.MULTI_ROLE)
    async with Http("master") as http, Leader(url) as leader:
        for _ in range(10):
            with contextlib.suppress(UnavailableError):
                await leader.url()
        subscription = Subscription(http, leader, info, on_event, lambda error: None, master_has_limits=True)
        return await race(subscription.run(patience=60), measure(first))


async def large_registry(url: str, agents: int) -> None:
    async with Cluster(shlex.join([*OFFERD, "master", "--quiet", "--no-jobs", f"--zk={url}"]), seed=1) as cluster:
        print(f"{agents} simulated agents join: {(await cluster.add_agents(agents)).wall:.2f} s")
        registrations = cluster.pool.registrations()
        cluster.daemon.terminate()
        start = time.perf_counter()
        await cluster.start_master()
        print(f"a new master starts and reads them: {time.perf_counter() - start:.2f} s")
        await cluster.join(registrations)
        print(f"and all are back: {time.perf_counter() - start:.2f} s")
        cluster.daemon.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--agents", type=int, default=50_000, help="simulated ones, which stay in the registry")
    parser.add_argument("--real-agents", type=int, default=2)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the daemons are stopped.
    claim, ports = claim_ports()
    port = next(ports)
    with claim, tempfile.TemporaryDirectory(prefix="failover-") as directory, Processes(directory) as processes:
        processes.start(ZOOKEEPER, f"{directory}/zookeeper", "127.0.0.1", port, f"tickTime={TICK_MILLISECONDS}")
        url = f"zk://127.0.0.1:{port}/offerd"
        if options.agents:
            asyncio.run(large_registry(url, options.agents))
        if (
            options.rounds
            and asyncio.run(failovers(processes, url, options.rounds, options.real_agents)) > MOST_SECONDS
        ):
            sys.exit(f"Offers must resume within {MOST_SECONDS:g} s.")


if __name__ == "__main__":
    main()
