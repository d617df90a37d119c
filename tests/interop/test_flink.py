"""The real Flink, started by its own scripts, on offerd's Java drivers, with offerd installed from its wheel."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from ha.zookeeper import ElectedCluster, running
from harness.cluster import DaemonProcess, processes_under
from harness.waiting import becomes, eventually
from harness.wire import HOST

from .installs import CLIENTS, flink_home, from_wheel, spark_home

pytestmark = [pytest.mark.interop, pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")]

PATIENCE = 300
CLONE_NEWNET = 0x40000000
# Flink 1.13 is older than Java 17's closed modules.
OPENED = "java.lang java.net java.nio java.util java.util.concurrent.atomic sun.net.util"
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 " + " ".join(f"--add-opens=java.base/{it}=ALL-UNNAMED" for it in OPENED.split())
SETTINGS = {
    "jobmanager.rpc.address": HOST,
    "jobmanager.memory.process.size": "768m",
    "taskmanager.memory.process.size": "1g",
    "taskmanager.host": HOST,
    "mesos.resourcemanager.tasks.cpus": 1,
    "mesos.resourcemanager.declined-offer-refuse-duration": 1000,
    "containerized.taskmanager.env.JDK_JAVA_OPTIONS": JAVA_OPTIONS,
    "parallelism.default": 2,
    "restart-strategy": "fixed-delay",
    "resourcemanager.taskmanager-timeout": 20_000,
    "slot.idle.timeout": PATIENCE * 1000,
    "akka.ask.timeout": "60 s",
}


@contextlib.contextmanager
def only_loopback():
    """Move this thread, and all that it starts, to a new network namespace. Flink tries every interface."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as before:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("needs root, for a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0


class Flink:
    """A copy of Flink that is set up as the guide says."""

    def __init__(self, folder):
        self.offerd, self.home = from_wheel(folder / "wheel") / "offerd", folder / "flink"
        for part in "bin", "conf", "lib":
            shutil.copytree(flink_home() / part, self.home / part, ignore=shutil.ignore_patterns("flink-table*"))
        [mesos_jar] = self.home.glob("lib/flink-dist*.jar")
        hadoop = ":".join(map(str, spark_home().glob("jars/hadoop-client-*.jar")))
        self.env = ["env", f"JDK_JAVA_OPTIONS={JAVA_OPTIONS}", f"XDG_CACHE_HOME={folder}", f"HADOOP_CLASSPATH={hadoop}"]
        driver = subprocess.check_output([*self.env, self.offerd, "jvm-classpath", mesos_jar], text=True)
        shutil.copy(driver.strip(), self.home / "lib")
        self.job = folder / "job.jar"
        subprocess.run(["javac", "-cp", mesos_jar, "-d", folder / "job", CLIENTS / "FlinkJob.java"], check=True)
        subprocess.run(["jar", "cfe", self.job, "FlinkJob", "-C", folder / "job", "."], check=True)

    def configure(self, settings):
        (self.home / "conf/flink-conf.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))

    @contextlib.contextmanager
    def running(self, script, *arguments):
        program = DaemonProcess([*self.env, self.home / "bin" / script, *arguments], self.home / f"{script}.log")
        program.spawn()
        try:
            yield program
        finally:
            program.kill()


def test_a_job_outlives_a_failover_of_masters_and_a_lost_task_manager(tmp_path):
    def wait_for_attempt(number):
        becomes(lambda: len(list(gate.glob(f"{number}.*"))), 2, PATIENCE)

    def task_managers():
        return sorted(name for name, state in cluster.master.task_states().items() if state == "TASK_RUNNING")

    flink = Flink(tmp_path)
    (gate := tmp_path / "gate").mkdir()
    with contextlib.ExitStack() as stack:
        stack.enter_context(only_loopback())
        zookeeper = stack.enter_context(running(tmp_path / "zookeeper"))
        cluster = stack.enter_context(contextlib.closing(ElectedCluster(tmp_path, zookeeper, "/mesos")))
        cluster.command = [str(flink.offerd)]
        first, second = cluster.add_master(), cluster.add_master()
        agents = [cluster.add_agent("cpus:1;mem:2048;ports:" + it) for it in ("[31000-31009]", "[31010-31019]")]
        flink.configure(SETTINGS | {"mesos.master": cluster.url, "io.tmp.dirs": tmp_path, "web.tmpdir": tmp_path})
        session = stack.enter_context(flink.running("mesos-appmaster.sh"))
        eventually(lambda: first.frameworks() or session.process.poll(), PATIENCE)
        assert session.process.poll() is None, session.log.read_text()

        job = stack.enter_context(flink.running("flink", "run", flink.job, gate))
        wait_for_attempt(0)
        before = task_managers()
        assert len(before) == 2

        first.kill()
        eventually(second.leads, PATIENCE)
        cluster.expect_leader(second)
        eventually(lambda: any(it["connected"] for it in second.frameworks().values()), PATIENCE)
        becomes(task_managers, before, PATIENCE)
        assert not list(gate.glob("1.*"))

        [lost] = [it for it in processes_under(agents[0].flags["work_dir"]) if it.name() == "java"]
        lost.kill()
        wait_for_attempt(1)
        (gate / "go").touch()
        assert job.process.wait(PATIENCE) == 0, job.log.read_text()
        assert "sums [(0,249500), (1,250000)]" in job.log.read_text()

        # Flink gives idle task managers back. So it does with the replacement, if it notices the loss only much later.
        becomes(task_managers, [], PATIENCE)
        ends = [["TASK_FAILED", *["TASK_KILLED"] * given_back] for given_back in (2, 3)]
        eventually(lambda: sorted(second.task_states("completed_tasks").values()) in ends, PATIENCE)
