"""What a master that does not lead does with libprocess links."""

import contextlib
import socket

import pytest

from ha.zookeeper import ElectedCluster, running
from harness import wire
from harness.waiting import TIMEOUT


@pytest.fixture
def elected(tmp_path, tmp_path_factory, only_offerd):
    with (
        running(tmp_path_factory.mktemp("zookeeper")) as zookeeper,
        contextlib.closing(ElectedCluster(tmp_path, zookeeper, "/mesos")) as cluster,
    ):
        yield cluster


def test_a_standby_keeps_a_schedulers_link_and_hangs_up_on_an_agent(elected):
    leader, standby = elected.add_master(), elected.add_master()

    def tell(link, name, sender):
        head = f"POST /master/{name} HTTP/1.1\r\nUser-Agent: libprocess/{sender}@{leader.address}\r\n\r\n"
        link.sendall(head.encode())

    with socket.create_connection((wire.HOST, standby.port), TIMEOUT) as link:
        for _ in range(3):
            tell(link, "mesos.scheduler.Call", "scheduler(1)")
            assert link.recv(4096).startswith(b"HTTP/1.1 202")
        assert "does not lead" in standby.log.read_text()
        tell(link, "mesos.internal.ReregisterSlaveMessage", "slave(1)")
        assert b"".join(iter(lambda: link.recv(4096), b"")).count(b"HTTP") <= 1
