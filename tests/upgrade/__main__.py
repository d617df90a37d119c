"""Has the release write the files that `test_stored_files.py` opens. Run `python -m upgrade` as root in `tests`."""

import base64
import contextlib
import json
import shutil
import signal
import tarfile
import tempfile
import uuid
from pathlib import Path

from ha.zookeeper import running
from harness.cluster import Cluster
from harness.waiting import TIMEOUT, eventually

from .release import COMMIT, REGISTRY, VOLUME, command_task, fill_registry, install, reserve_with_volume, run

ARCHIVE = Path(__file__).with_name(f"written-by-{COMMIT}.tar.gz")
NODE = "log_replicas/offerd/registry"
LEFT_OUT = {"lock", "log", "socket", "cgroups"}  # They are no stored state, and name the machine.


def record(top, kept):
    release = install(top)
    (top / "boot_id").write_text(f"{uuid.UUID(int=1)}\n")
    # With a made-up boot ID, the files are those of a machine that has restarted, wherever they are opened.
    script = f'mount --bind {top}/boot_id /proc/sys/kernel/random/boot_id && exec "$@"'
    with contextlib.closing(Cluster(top, release)) as cluster:
        master = cluster.master
        fill_registry(cluster, release)
        agent = cluster.add_agent(command=["unshare", "--mount", "sh", "-c", script, "sh", *release])
        framework = reserve_with_volume(cluster, agent)
        script = "echo old row >data/table; echo output; until [ -e data/go ]; do sleep 0.05; done; exit 3"
        framework.launch(agent, command_task(agent, "writer", script, VOLUME))
        framework.update("writer", state="TASK_RUNNING")
        facts = {"registry": master.get(REGISTRY), "agent": agent.id, "hostname": agent.hostname}
        facts |= {"framework": framework.id}
        work_dir = Path(agent.flags["work_dir"])
        agent.process.send_signal(signal.SIGTERM)
        agent.process.wait(TIMEOUT)
        master.kill()  # So that the newest commits are only in SQLite's log.
        (work_dir / "volumes/roles/db/rows/go").touch()
        eventually((work_dir / "supervisor/history").exists)
    shutil.copytree(master.flags["work_dir"], kept / "master", ignore=lambda *_: LEFT_OUT | {"address"})
    shutil.copytree(work_dir, kept / "agent", symlinks=True, ignore=lambda *_: LEFT_OUT | {"data", "latest"})
    source = ["registry", "--from", master.flags["work_dir"], "--to"]
    run(release, *source, kept / "registry.backup").check_returncode()
    with running(top / "zookeeper") as client:
        run(release, *source, f"zk://127.0.0.1:{client.port}/mesos").check_returncode()
        names = [NODE, *(f"{NODE}/{child}" for child in client.get_children(f"/mesos/{NODE}"))]
        facts["nodes"] = {name: base64.b64encode(client.get(f"/mesos/{name}")[0]).decode() for name in names}
    (kept / "facts.json").write_text(json.dumps(facts, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top, tempfile.TemporaryDirectory() as kept:
        record(Path(top), Path(kept))
        with tarfile.open(ARCHIVE, "w:gz") as archive:
            for entry in sorted(Path(kept).iterdir()):
                archive.add(entry, entry.name)
