"""How connections end, and what is done of a request whose caller has gone or whose handler fails."""

import base64
import contextlib
import json
import os
import shutil
import socket
import sys

import pytest

from access.test_machines import AGENT, MASTER, Machine
from harness import wire
from harness.cluster import OFFERD
from harness.waiting import becomes, eventually
from offerd.net.limits import MAX_MESSAGE_BYTES, ServerLimits
from offerd.net.server.listener import open_port

from .test_limits import answer, head, post, sockets  # noqa: F401

FAILING_READS = """
import sys
from offerd.cli import main
from offerd.master.views import legacy, operator

legacy.state = operator.get_state = lambda *_: 1 / 0
sys.exit(main())
"""


def test_a_read_that_fails_leaves_the_master_running(cluster):
    master = cluster.start_master(command=[sys.executable, "-c", FAILING_READS])
    assert (master.request("GET", "/state").status, master.post("GET_STATE")) == (500, 500)
    with contextlib.suppress(*wire.BROKEN):
        master.post("SUBSCRIBE")
    becomes(lambda: master.log.read_text().count("ZeroDivisionError"), 3)
    assert master.set_weights({"a": 2}) == 200


def test_a_caller_with_credentials_need_not_wait_for_its_answer(cluster, sockets):  # noqa: F811
    master = cluster.start_secure_master(("admin", "secret"))
    login = f"Authorization: Basic {base64.b64encode(b'admin:secret').decode()}"
    master.pause()
    for role in "abc":
        call = wire.call_body("UPDATE_WEIGHTS", {"weight_infos": [{"role": role, "weight": 2}]})
        sockets(master, post("/api/v1", call, login)).close()
    master.resume()
    becomes(lambda: sorted(it["role"] for it in master.get("/weights")), list("abc"))


def test_only_an_admitted_agent_may_send_a_large_report(cluster, sockets):  # noqa: F811
    credentials = cluster.file("credentials", "admin secret")
    master = cluster.start_master(credentials=credentials, authenticate_agents=True)
    path, sender = "/master/mesos.internal.ReregisterSlaveMessage", "Libprocess-From: slave(1)@127.0.0.1:1"
    status, reason = answer(sockets(master, head(path, MAX_MESSAGE_BYTES + 1, sender)))
    assert (status, "--credential" in reason, reason in master.log.read_text()) == (403, True, True)


def test_a_connection_that_is_made_while_the_daemon_starts_has_keep_alive():
    port = open_port("127.0.0.1", 0, ServerLimits(request_seconds=7))
    with port, socket.create_connection(port.getsockname()), port.accept()[0] as accepted:
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 7


@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("ip", "ss", "nsenter", "curl"))), reason="needs root and iproute2"
)
def test_the_connections_of_a_machine_that_vanishes_end(tmp_path):
    with contextlib.ExitStack() as stack:
        first, second = Machine(stack), Machine(stack)
        first.run("ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", str(second.holder.pid))
        for machine, ip in ((first, MASTER), (second, AGENT)):
            machine.run("sh", "-ec", f"ip address add {ip}/24 dev cable; ip link set cable up; ip link set lo up")
        flags = ["--no-hostname_lookup", "--allow_unauthenticated"]
        master = ["master", f"--work_dir={tmp_path}/master", f"--ip={MASTER}", "--request_timeout=500ms"]
        agent = ["agent", f"--work_dir={tmp_path}/agent", f"--ip={AGENT}", f"--master={MASTER}:5050"]
        first.start([*first.inside, *OFFERD, *master, *flags, "--agent_ping_timeout=15mins"])
        second.start([*second.inside, *OFFERD, *agent, *flags, "--registration_backoff_factor=50ms"])

        def connections():
            return first.run("ss", "-Htn", "state", "established", "dst", AGENT).stdout.splitlines()

        def has_agent():
            status, body = first.ask(f"{MASTER}:5050/metrics/snapshot")
            return status == 200 and json.loads(body)["master/messages_update_slave"]

        eventually(has_agent)
        becomes(lambda: [it.split()[1] for it in connections()], ["0", "0"])  # Its own and the master's, both idle.
        second.run("ip", "address", "flush", "dev", "cable")
        becomes(connections, [])
