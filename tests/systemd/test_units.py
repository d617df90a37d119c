"""The units of deploy/, under a real systemd. They stay installed, so only scripts/test-cgroups-v2 runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.waiting import TIMEOUT, becomes, eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
TASKS = "/offerd.slice/offerd-tasks.service"
IP = "127.0.0.1"

pytestmark = pytest.mark.skipif(
    not os.environ.get("OFFERD_TEST_GUEST") or os.geteuid() != 0, reason="needs root in a guest that is thrown away"
)


def sh(script, check=True):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=3 * TIMEOUT)
    if check and done.returncode:
        pytest.fail(f"{script}\n{done.stdout}{done.stderr}{sh('journalctl -n 60 --no-pager', check=False)}")
    return done.stdout + done.stderr


def listed(what):
    done = subprocess.run(["/opt/offerd/bin/offerd", what, "--json"], capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else []


@pytest.fixture(scope="module")
def master():
    """Follows deploy/README.md, but with one master and no ZooKeeper."""
    sh(f"""
        mkdir -p /opt /etc/offerd ~/.config && ln -s {sys.prefix} /opt/offerd && cd ~
        /opt/offerd/bin/offerd init-security keys --masters {IP} --agents {IP}
        cp -r keys/client ~/.config/offerd
        cp {DEPLOY}/*.service /etc/systemd/system/
        sed 's/192.0.2.1$/{IP}/; /MESOS_ZK/d' {DEPLOY}/master.env >/etc/offerd/master.env
        sed 's/192.0.2.101/{IP}/; s|zk://.*|{IP}|' {DEPLOY}/agent.env >/etc/offerd/agent.env
        useradd --system offerd-master && useradd --system offerd-agent
        cp -r keys/masters/{IP} /etc/offerd/master && chown -R offerd-master /etc/offerd/master
        cp -r keys/agents/{IP} /etc/offerd/agent
        mkdir /etc/systemd/system/offerd-master.service.d  # This checkout may be in /tmp, which the unit hides.
        printf '[Service]\\nBindReadOnlyPaths={DEPLOY.parent}' >/etc/systemd/system/offerd-master.service.d/here.conf
        systemctl daemon-reload && systemctl start offerd-master
    """)
    yield
    sh("systemctl stop offerd-master")


@pytest.fixture(params=["root", "offerd-agent"])
def user(request, master):
    if request.param != "root":
        sh(f"""
            for unit in agent tasks; do
                install -D -m 644 {DEPLOY}/without-root.conf /etc/systemd/system/offerd-$unit.service.d/user.conf
            done
            chown -R offerd-agent /etc/offerd/agent && systemctl daemon-reload
        """)
    sh("systemctl start offerd-agent")
    eventually(lambda: [it for it in listed("agents") if it["state"] == "active"], explain=lambda: sh("journalctl"))
    yield request.param
    sh("systemctl stop offerd-tasks && rm -rf /var/lib/offerd-agent")


def test_systemd_knows_every_key(master):
    assert sh("systemd-analyze verify /etc/systemd/system/offerd-*.service") == ""


def test_tasks_are_limited_in_the_delegated_unit_and_outlive_the_agent(user):
    sh("systemd-run --setenv=HOME --setenv=USER=root /opt/offerd/bin/offerd run --cpus .1 --mem 64 -- sleep 4321")
    pid = eventually(lambda: sh("pgrep -fx 'sleep 4321'", check=False).strip())
    cgroup = Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::")
    assert (cgroup.startswith(f"{TASKS}/"), Path(f"/proc/{pid}").owner()) == (True, user)

    sh("systemctl restart offerd-agent && systemctl daemon-reload")
    assert "memory" in sh("/opt/offerd/bin/offerd run --cpus .1 --mem 32 -- tail /dev/zero", check=False).lower()
    assert Path(f"/sys/fs/cgroup{cgroup}/memory.max").read_text() == f"{64 << 20}\n"
    assert Path(f"/proc/{pid}").exists()
    assert [str(it) for it in Path("/sys/fs/cgroup").rglob("offerd-" + "[0-9a-f]" * 12) if TASKS not in str(it)] == []

    sh("systemctl stop offerd-tasks")
    becomes(Path(f"/proc/{pid}").exists, False)
    assert not Path(f"/sys/fs/cgroup{TASKS}").exists()
