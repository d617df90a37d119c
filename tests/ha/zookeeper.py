"""A real ZooKeeper, a relay in front of it that can fail, and a cluster whose masters it elects."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from kazoo.client import KazooClient

from harness import wire
from harness.cluster import START_TIMEOUT, Cluster, Daemon, claim_ports
from harness.waiting import eventually

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "zookeeper"


def skip_unless_installed():
    if not (shutil.which("java") and Path("/usr/share/java/zookeeper.jar").exists()):
        pytest.skip("needs: apt-get install --no-install-recommends libzookeeper-java default-jre-headless")


@contextlib.contextmanager
def client_of(port, **options):
    client = KazooClient(f"{wire.HOST}:{port}", connection_retry={"max_tries": -1, "max_delay": 0.1}, **options)
    client.start(START_TIMEOUT)
    try:
        yield client
    finally:
        client.stop()
        client.close()


@contextlib.contextmanager
def running(directory, *settings):
    """A client of a new server, which has the server's `port`."""
    skip_unless_installed()
    claim, ports = claim_ports()
    port = next(ports)
    with claim, subprocess.Popen([SCRIPT, directory, wire.HOST, str(port), *settings]) as server:
        try:
            with client_of(port) as client:
                client.port = port
                yield client
        finally:
            server.kill()


class Relay:
    """Clear `up` or `down` to hold back what goes to or comes from ZooKeeper.

    Or set `last_request` to bytes of a request, to have `down` cleared as that request passes.
    """

    def __init__(self, target):
        self._target, self._sockets = target, []
        self._listener = socket.create_server((wire.HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.up, self.down = threading.Event(), threading.Event()
        self.heal()
        threading.Thread(target=self._accept, daemon=True).start()

    def heal(self):
        self.last_request = None
        self.up.set()
        self.down.set()

    def cut(self):
        """End the connections, and lose what was held back."""
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)
        self.heal()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection((wire.HOST, self._target))
                self._sockets += near, far
                for pump in ((near, far, self.up), (far, near, self.down)):
                    threading.Thread(target=self._pump, args=pump, daemon=True).start()

    def _pump(self, source, sink, is_open):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                is_open.wait()
                if (last := self.last_request) and last in data:
                    self.down.clear()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Candidate(Daemon):
    """A master in an election. As a standby it serves only `/health`."""

    def is_healthy(self):
        return self.request("GET", "/health").status == 200

    def leads(self):
        with contextlib.suppress(*wire.BROKEN):
            return self.post("GET_HEALTH") == 200

    def redirects_to(self, other):
        with contextlib.suppress(*wire.BROKEN):
            return self.request("GET", "/state").headers["Location"] == f"//localhost:{other.port}/state"


class ElectedCluster(Cluster):
    """`master` is the one that was last seen to lead."""

    def __init__(self, directory, zookeeper, path):
        super().__init__(directory)
        self.zookeeper, self.path, self.masters = zookeeper, path, []
        self.url = self.url_at(zookeeper.port)

    def url_at(self, port, credentials=""):
        return f"zk://{credentials}{wire.HOST}:{port}{self.path}"

    def new_master(self, **flags):
        flags = {"hostname": "localhost", "allocation_interval": "50ms", "zk": self.url, **flags}
        work_dir = self.directory / f"master{len(self.masters) + 1}"
        self.masters.append(Candidate(self.command, "master", next(self._ports), work_dir, flags))
        return self.masters[-1]

    def add_master(self, **flags):
        """The first one leads, and the others stand by."""
        master = self.new_master(**flags)
        master.start()
        if self._master:
            eventually(lambda: master.redirects_to(self._master))
        else:
            self.expect_leader(master)
        return master

    def expect_leader(self, master):
        eventually(master.leads, explain=lambda: f"{master.log.name} does not lead")
        self._master = master
        for agent in self._agents:
            agent.master = master

    def new_agent(self, *arguments, **flags):
        return super().new_agent(*arguments, **{"master": self.url, **flags})

    def candidates(self):
        names = sorted(name for name in self.zookeeper.get_children(self.path) if name.startswith("json.info_"))
        return {name: json.loads(self.zookeeper.get(f"{self.path}/{name}")[0]) for name in names}

    def close(self):
        for master in self.masters:
            master.kill()
        super().close()
