"""`offerd import --check`."""

import json
import subprocess

import pytest

from harness.cluster import MESOS, OFFERD
from harness.scheduler import FOREVER
from offerd.cli.exits import Exit
from offerd.cli.setup.import_check import settings, work
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.master.flags import MasterFlags
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Response

REMOTE_VOLUME = {
    "container_path": "data",
    "mode": "RW",
    "source": {"type": "DOCKER_VOLUME", "docker_volume": {"driver": "rexray", "name": "v"}},
}


def check(*arguments):
    done = subprocess.run([*OFFERD, "import", "--check", "--json", *arguments], capture_output=True, text=True)
    return done.returncode, {(it["verdict"], it["name"]): it["reason"] for it in json.loads(done.stdout)}


def docker(**fields):
    return {"type": "DOCKER", "docker": {"image": "app", **fields}}


def judge(container=None, command=None, agent=None, user="root", **fields):
    ids = {"task_id": {"value": "t"}, "framework_id": {"value": "f"}, "agent_id": {"value": "a"}}
    state = Response.GetState(get_tasks={"tasks": [pb.Task(container=container, user=user, **ids, **fields)]})
    found = work.of_cluster(state, {("a", "f", "t"): pb.ExecutorInfo(command=command)}, {"a": agent} if agent else {})
    return "; ".join(f"{it.verdict}: {it.reason}" for it in found)


@pytest.mark.parametrize(
    ("task", "verdict", "cause"),
    [
        ({"container": docker(parameters=[{"key": "cgroup-parent", "value": "x"}])}, "refused", "cgroup-parent"),
        ({"container": docker(parameters=[{"key": "shm-size", "value": "big"}])}, "refused", "shm-size"),
        ({"container": {"type": "MESOS", "volumes": [REMOTE_VOLUME]}}, "refused", "rexray"),
        ({"container": docker(network="BRIDGE", parameters=[{"key": "p", "value": "1:2"}])}, "refused", "Port [1]"),
        ({"container": docker(privileged=True), "user": "web"}, "refused", "--allow_privileged"),
        ({"container": docker(parameters=[{"key": "v", "value": "/a:/b"}]), "user": "web"}, "differs", "runs as web"),
        ({"container": docker(network="USER") | {"network_infos": [{"name": "weave"}]}}, "differs", "network weave"),
        ({"health_check": {"type": "TCP", "tcp": {"port": 0}}}, "refused", "port 0"),
        ({"container": docker(parameters=[{"key": "volume", "value": "db:/data"}])}, "differs", "db starts empty"),
        ({"command": {"uris": [{"value": "hdfs://u:pw@name/app.tgz"}]}}, "differs", "hdfs://name/app.tgz needs fsspec"),
    ],
)
def test_a_task_is_judged_as_the_agent_would(task, verdict, cause):
    assert (found := judge(**task)).startswith(verdict)
    assert cause in found


def test_a_task_that_would_run_the_same_is_not_listed():
    assert judge(docker(parameters=[{"key": "label", "value": "a=b"}]), {"uris": [{"value": "https://a/b"}]}) == ""
    assert judge(docker(volume_driver="rexray"), executor_id={"value": "custom"}) == "", "that is the executor's affair"


def test_the_flags_of_its_agent_decide_what_a_task_may_have():
    agent, _ = settings.of_daemon(AgentFlags, {"allow_privileged": "true", "network_cni_config_dir": "/far/away"}, "a")
    assert judge(docker(privileged=True), agent=agent, user="web") == judge(docker(privileged=True), user="root") == ""


def test_what_a_daemon_reports_reads_no_file_and_imports_no_module(tmp_path):
    (tmp_path / "port").write_text("not a port")
    reported = {"port": f"file://{tmp_path}/port", "allocator": "antigravity:Fly", "acls": "permissive: false"}
    _, found = settings.of_daemon(MasterFlags, reported, "master")
    assert [(it.name, "C++" in it.reason) for it in found if it.verdict == "refused"] == [("--allocator", True)]


def test_defaults_that_differ_are_listed():
    reported = {"isolation": "posix/cpu,posix/mem", "http_credentials": "/c", "authenticate_http_readwrite": "true"}
    names = {it.name for it in settings.of_daemon(AgentFlags, reported, "a")[1]}
    assert names == {"--ip", "--isolation", "--authenticate_http_readonly", "--authenticate_http_executors"}


def test_every_objection_to_a_machines_folders_is_listed(tmp_path):
    files = {"mesos/zk": "zk://a:1/m", "mesos-master/authorizers": "opa", "mesos-master/quorum": "2"}
    files |= {"ours/isolation": "network/ports", "ours/resources": "cpus:x", "ours/hadoop_home": "/h", "ours/tpyo": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    code, found = check(f"--flags_dir={tmp_path}/mesos,{tmp_path}/mesos-master,{tmp_path}/ours")
    assert code == Exit.REFUSED
    assert [name for verdict, name in found if verdict == "refused"] == [
        *("--authorizers", "--isolation", "--resources", "--tpyo")
    ]
    assert {("differs", "--hadoop_home"), ("ignored", "--quorum")} <= found.keys()


def test_a_cluster_without_objections_passes_and_nothing_is_written(cluster, tmp_path):
    master, agent = cluster.start_master(), cluster.add_agent()
    cluster.subscribe("web", failover_timeout=FOREVER).run(agent, "plain")
    (tmp_path / "none").mkdir()
    arguments = f"--from={master.address}", f"--work_dir={tmp_path}/new", f"--flags_dir={tmp_path}/none"
    code, found = check(*arguments)
    assert (code, {verdict for verdict, _ in found}, (tmp_path / "new").exists()) == (0, {"differs"}, False)
    assert ("differs", "plain") not in found


@pytest.mark.interop
def test_the_real_mesos_is_read_and_left_as_it_was(cluster, tmp_path):
    (tmp_path / "agents").write_text("localhost\n")
    master = cluster.start_master(command=MESOS, acls='{"permissive": true}', whitelist=f"file://{tmp_path}/agents")
    agent = cluster.add_agent(command=MESOS, hostname="localhost", hadoop_home="/opt/hadoop")
    framework = cluster.subscribe("web")
    framework.run(agent, "plain")
    executor = framework.executor("other") | {"container": docker() | {"type": "MESOS"}}
    framework.run(agent, "mixed", executor=executor)
    before = master.get("/registrar(1)/registry"), master.task_states()

    code, found = check(f"--from={master.address}")
    assert code == Exit.REFUSED
    assert {name for verdict, name in found if verdict in ("refused", "unchecked")} == {"--whitelist", "mixed"}
    assert "container.docker" in found["refused", "mixed"]
    assert {("differs", "--hadoop_home"), ("differs", "--isolation")} <= found.keys()
    assert (master.get("/registrar(1)/registry"), master.task_states()) == before
    print(
        subprocess.run(
            [*OFFERD, "import", "--check", f"--from={master.address}"], capture_output=True, text=True
        ).stdout
    )


@pytest.mark.parametrize("name", ["HierarchicalDRF", "hierarchical"])
def test_mesoss_own_allocator_is_accepted_by_either_name(name):
    _, found = settings.of_daemon(MasterFlags, {"allocator": name}, "master")
    assert "--allocator" not in [it.name for it in found]
