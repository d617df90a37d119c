"""A master and an agent on two machines, which are network namespaces with nothing but a cable between them."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from harness.cluster import OFFERD
from harness.waiting import TIMEOUT, eventually

from .people import ADMIN

MASTER, AGENT, THIRD = "192.0.2.1", "192.0.2.2", "192.0.2.3"


class Machine:
    def __init__(self, stack):
        self._stack = stack
        self.holder = self.start(["unshare", "--net", "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE)
        if not self.holder.stdout.readline():
            pytest.skip("network namespaces cannot be made here")
        self.inside = ["nsenter", f"--target={self.holder.pid}", "--net"]

    def start(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(process.terminate)
        return process

    def run(self, *command, check=True):
        return subprocess.run([*self.inside, *command], capture_output=True, text=True, timeout=TIMEOUT, check=check)

    def ask(self, url, *options):
        answer = self.run("curl", "-s", "--noproxy", "*", "-w", "\n%{http_code}", *options, url, check=False).stdout
        body, _, status = answer.rpartition("\n")
        return int(status), body


@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nsenter", "curl"))), reason="needs root, iproute2 and curl"
)
def test_root_on_another_machine_is_a_stranger(tmp_path):
    (secrets := tmp_path / "secrets").write_text(" ".join(ADMIN))
    as_admin, order = ("-u", ":".join(ADMIN)), ("-A", f"libprocess/master@{MASTER}:5050", "-d", "")
    with contextlib.ExitStack() as stack:
        first, second = Machine(stack), Machine(stack)
        first.run("ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", str(second.holder.pid))
        # Each daemon has its machine's second address, which the kernel would not pick to call from.
        for machine, addresses in ((first, (THIRD, MASTER)), (second, ("192.0.2.4", AGENT))):
            steps = [*(f"address add {it}/24 dev cable" for it in addresses), "link set cable up", "link set lo up"]
            machine.run("sh", "-ec", ";".join(f"ip {step}" for step in steps))
        flags = [f"--work_dir={tmp_path}/master", "--no-hostname_lookup"]
        first.start([*first.inside, *OFFERD, "master", *flags, f"--ip={MASTER}", f"--credentials={secrets}"])
        flags = [f"--ip={AGENT}", f"--master={MASTER}:5050", f"--credential={secrets}", f"--http_credentials={secrets}"]
        flags += f"--work_dir={tmp_path}/agent", "--no-hostname_lookup", "--registration_backoff_factor=50ms"
        second.start([*second.inside, *OFFERD, "agent", *flags])

        def is_registered():
            status, body = first.ask(f"{AGENT}:5051/metrics/snapshot", *as_admin)
            return status == 200 and json.loads(body)["slave/registered"]

        eventually(is_registered)
        assert [it.ask(f"{MASTER}:5050/state")[0] for it in (first, second)] == [200, 401]
        assert [it.ask(f"{AGENT}:5051/state")[0] for it in (first, second)] == [401, 200]
        for source in (THIRD, MASTER):
            url = f"{AGENT}:5051/slave(1)/mesos.internal.ShutdownMessage"
            assert first.ask(url, *order, "--interface", source)[0] == 403
        as_agent = ("-A", f"libprocess/slave(1)@{AGENT}:5051", "-d", "", "--interface", AGENT)
        assert second.ask(f"{MASTER}:5050/master/mesos.internal.PongSlaveMessage", *as_agent)[0] == 403
        assert is_registered()
