"""The released offerd, installed from the history, and a cluster's worth of state for it to store."""

import subprocess
import sys
from pathlib import Path

from harness import messages
from harness.cluster import OFFERD
from harness.messages import cpus, disk, dynamic, ident, mem, volume, window
from harness.waiting import TIMEOUT, becomes

COMMIT = "d9d67e4"
TOP = Path(__file__).resolve().parents[2]
REGISTRY = "/registrar(1)/registry"
OURS = dynamic("db")
VOLUME = volume("rows", 64, OURS)


def install(folder):
    """The command that runs the release, or None in a checkout without its commit."""
    archive = subprocess.run(["git", "-C", TOP, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        return None
    (folder / "source").mkdir()
    subprocess.run(["tar", "-x", "-C", folder / "source"], input=archive.stdout, check=True)
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "-t", folder / "site", folder / "source"], check=True
    )
    return ["env", f"PYTHONPATH={folder / 'site'}", *OFFERD]


def run(command, *arguments):
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=3 * TIMEOUT)


def command_task(agent, name, script, *resources):
    task = {"name": name, "task_id": ident(name), "agent_id": ident(agent.id), "command": {"value": script}}
    return task | {"resources": [cpus(0.25), mem(64), *resources]}


def fill_registry(cluster, command):
    """Put something into each of the release's tables that lasts."""
    master = cluster.master
    assert master.set_weights({"db": 2.5}) == 200
    assert master.set_quota("web", guarantees={"cpus": 1}, limits={"cpus": 3}, force=True) == 200
    gone, drained = cluster.add_agent(command=command), cluster.add_agent(command=command)
    for agent in (gone, drained):
        agent.wait_until_it_knows_its_id()
    assert master.post("DRAIN_AGENT", agent_id=ident(drained.id)) == 200
    becomes(lambda: master.agents()[drained.id]["drain_info"]["state"], "DRAINED")
    for agent in (gone, drained):
        agent.kill()
    assert master.post("MARK_AGENT_GONE", agent_id=ident(gone.id)) == 200
    down = {"hostname": "down.localhost", "ip": "127.0.0.2"}
    assert master.schedule_maintenance(window() | {"machine_ids": [down]}) == 200
    assert master.post("START_MAINTENANCE", machines=[down]) == 200


def reserve_with_volume(cluster, agent):
    """Returns a framework that is offered the volume."""
    master = cluster.master
    assert master.reserve(agent, cpus(1, OURS), disk(64, OURS)) == 202
    assert master.post("CREATE_VOLUMES", agent_id=ident(agent.id), volumes=[VOLUME]) == 202
    return cluster.subscribe("db", checkpoint=True, failover_timeout=3600)


def what_is_kept(master, agent):
    total = master.total_resources(agent)
    return messages.by_reservation(total, "cpus"), messages.volumes(total)
