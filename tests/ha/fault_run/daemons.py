"""ZooKeeper, three masters and five agents, each on a host of its own, and the faults to inject into them."""

import contextlib

from harness.cluster import OFFERD, Cluster, Daemon

from ..zookeeper import SCRIPT
from .network import Network

MASTERS, AGENTS = 3, 5
COMMON = {"hostname_lookup": False, "allow_unauthenticated": True, "zk_session_timeout": "2secs"}
MASTER = {
    "agent_ping_timeout": "500ms",
    "max_agent_ping_timeouts": 4,
    "agent_reregister_timeout": "3secs",
    "allocation_interval": "50ms",
}
AGENT = {"resources": "cpus:4;mem:4096;disk:4096;ports:[1-4]", "registration_backoff_factor": "100ms"}


class ZooKeeper(Daemon):
    def command_line(self):
        return [*self.command, SCRIPT, self.flags["work_dir"], self.flags["ip"], str(self.port)]


class Testbed(Cluster):
    def __init__(self, directory):
        self.network = Network()
        super().__init__(directory)
        self.host_of = {}
        self.zookeeper = self._place(ZooKeeper, [], "zookeeper", "", 2181, {})
        self.url = f"zk://{self.host_of[self.zookeeper].ip}:2181/mesos"
        flags = COMMON | MASTER | {"zk": self.url}
        self.masters = [self._place(Daemon, OFFERD, "master", number, 5050, flags) for number in range(MASTERS)]
        flags = COMMON | AGENT | {"master": self.url}
        self.agents = [self._place(Daemon, OFFERD, "agent", number, 5051, flags) for number in range(AGENTS)]

    def close(self):
        for daemon in self.host_of:
            daemon.kill()
        super().close()
        self.network.close()

    @contextlib.contextmanager
    def kill(self, victim, rng):
        victim.kill()
        yield ""
        victim.spawn()

    @contextlib.contextmanager
    def pause(self, victim, rng):
        victim.pause()
        yield ""
        victim.resume()

    @contextlib.contextmanager
    def partition(self, victim, rng):
        groups = {"ZooKeeper": [self.zookeeper], "the masters": self.masters, "the agents": self.agents}
        if victim.mode == "agent":
            del groups["the agents"]
        sides = {name: [self.host_of[it] for it in group] for name, group in groups.items() if victim not in group}
        side, others = rng.choice([*sides.items(), ("all", self.network.hosts)])
        host, way = self.host_of[victim], rng.choice(["both ways", "both ways", "inbound", "outbound"])
        others = [it for it in others if it is not host]
        if way != "outbound":
            host.stop_hearing(others)
        for other in others if way != "inbound" else ():
            other.stop_hearing([host])
        yield f" from {side}, {way},"
        for each in (host, *others):
            each.hear_all()

    def _place(self, kind, command, mode, number, port, flags):
        host = self.network.add_host()
        daemon = kind([*host.enter, *command], mode, port, self.directory / f"{mode}{number}", flags | {"ip": host.ip})
        self.host_of[daemon] = host
        return daemon
