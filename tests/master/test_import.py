import subprocess

from harness.cluster import FAST_PINGS, OFFERD
from harness.messages import ident, window
from harness.waiting import becomes

REGISTRY = "/registrar(1)/registry"


def offerd_import(source, work_dir, *more):
    command = [*OFFERD, "import", f"--from=127.0.0.1:{source.port}", f"--work_dir={work_dir}", *more]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_part_of_a_registry_is_copied(cluster, tmp_path):
    master = cluster.start_master(**FAST_PINGS)
    drained, silent, gone = (cluster.add_agent() for _ in range(3))
    absent = cluster.new_agent()
    assert master.post("DRAIN_AGENT", agent_id=ident(drained.id), max_grace_period={"seconds": 5}) == 200
    assert master.post("MARK_AGENT_GONE", agent_id=ident(gone.id)) == 200
    assert master.schedule_maintenance(window(absent, drained)) == 200
    assert master.post("START_MAINTENANCE", machines=[absent.machine]) == 200
    assert (master.set_weights({"a": 2}), master.set_quota("a", limits={"cpus": 3})) == (200, 200)
    silent.pause()
    becomes(lambda: list(master.agents()), [drained.id])
    before = master.get(REGISTRY)
    assert all(before.get(part) for part in ("slaves", "unreachable", "gone", "machines", "weights", "quota_configs"))

    assert "Another daemon" in offerd_import(master, master.flags["work_dir"]).stderr
    assert "gone agents: 1" in offerd_import(master, tmp_path / "new").stdout
    assert "--replace" in offerd_import(master, tmp_path / "new").stderr
    assert offerd_import(master, tmp_path / "new", "--replace", "--yes").returncode == 0
    master.flags["work_dir"] = str(tmp_path / "new")
    master.restart()
    assert master.get(REGISTRY) == before
