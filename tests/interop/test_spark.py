"""The real PySpark on offerd's Java drivers, with offerd installed from its wheel."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ha.zookeeper import ElectedCluster, running
from harness.cluster import DaemonProcess, claim_ports, processes_under
from harness.waiting import eventually
from tls.site import FIRST, SECOND, Site

from .installs import CLIENTS, from_wheel, spark_home

pytestmark = [pytest.mark.interop, pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")]

PATIENCE = 120
SUMS = "sums [(0, 249500), (1, 250000)]"
PROGRAM = CLIENTS / "spark_program.py"
GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "jvm-frameworks.md"
DISPATCHER = "org.apache.spark.deploy.mesos.MesosClusterDispatcher"


class Spark:
    def __init__(self, folder):
        self.offerd, self.home = [str(from_wheel(folder) / "offerd")], spark_home()
        command = [*self.offerd, "jvm-classpath", *self.home.glob("jars/mesos-*.jar")]
        self.classpath = subprocess.check_output(
            command, env=os.environ | {"XDG_CACHE_HOME": str(folder)}, text=True
        ).strip()
        self.variables = {
            "SPARK_HOME": str(self.home),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "PYSPARK_PYTHON": str(self.home.parents[3] / "bin" / "python"),
            "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        }

    def submit(self, master, settings, jobs, *options):
        usual = {"spark.ui.enabled": "false", "spark.executor.memory": "512m", "spark.cores.max": 2}
        usual |= {"spark.executor.cores": 1} | {f"spark.executorEnv.{k}": v for k, v in self.variables.items()}
        confs = [f"--conf={name}={value}" for name, value in (usual | settings).items()]
        own = f"--master=mesos://{master}", f"--driver-class-path={self.classpath}"
        return [self.home / "bin" / "spark-submit", *own, *confs, *options, PROGRAM, jobs]

    @contextlib.contextmanager
    def application(self, folder, master, settings, **variables):
        """Gives a function that runs one job. Leaving the block ends the application."""
        output, variables = folder / "spark.log", map("=".join, (self.variables | variables).items())

        def run_job():
            def results():
                assert process.poll() is None, output.read_text()[-3000:]
                return output.read_text().count(SUMS)

            before = results()
            jobs.write(b"\n")
            eventually(lambda: results() > before, PATIENCE, lambda: output.read_text()[-3000:])

        os.mkfifo(fifo := folder / "jobs")
        application = DaemonProcess(["env", *variables, *self.submit(master, settings, fifo)], output)
        application.spawn()
        process = application.process
        try:
            with fifo.open("r+b", buffering=0) as jobs:
                yield run_job
            assert process.wait(PATIENCE) == 0
        finally:
            application.kill()


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    return Spark(tmp_path_factory.mktemp("wheel"))


def add_agents(cluster, cpus=1):
    """Spark's executors listen on their agent's hostname."""
    return [cluster.add_agent(f"cpus:{cpus};mem:2048", hostname=host) for host in (FIRST, SECOND)]


def test_client_mode_as_a_user_over_tls_with_dynamic_allocation_and_a_lost_executor(spark, tmp_path):
    def tasks(state):
        found = json.loads(site.master.fetch("/tasks", site.tls, auth=site.admin)[1])["tasks"]
        return [task for task in found if task["state"] == state]

    def wait_for(count, state):
        eventually(lambda: len(tasks(state)) == count, PATIENCE, lambda: f"{state}: {tasks(state)}")

    with Site(tmp_path, spark.offerd) as site:
        site.start()
        site.add_user("ann", "--roles", "etl")
        settings = {
            "spark.mesos.role": "etl",
            "spark.dynamicAllocation.enabled": "true",
            "spark.dynamicAllocation.minExecutors": 1,
            "spark.dynamicAllocation.executorIdleTimeout": "5s",
            "spark.dynamicAllocation.shuffleTracking.timeout": "5s",
            "spark.mesos.rejectOfferDuration": "1s",
        }
        login = str(tmp_path / "ann" / "config.toml")
        with spark.application(
            tmp_path, site.master.address, settings, OFFERD_CONFIG=login, SPARK_USER="ann"
        ) as run_job:
            run_job()
            wait_for(1, "TASK_KILLED")  # A second executor was added for the job, and is given back.
            wait_for(1, "TASK_RUNNING")
            [kept] = tasks("TASK_RUNNING")
            assert kept["role"] == "etl"
            site.run("kill", kept["id"], "--yes")
            run_job()
        [ended] = json.loads(site.master.fetch("/frameworks", site.tls, auth=site.admin)[1])["completed_frameworks"]
        assert ended["principal"] == "ann"


def test_executors_outlive_a_failover_of_masters_and_a_lost_one_is_replaced(spark, tmp_path):
    def executors():
        return sorted(name for name, state in cluster.master.task_states().items() if state == "TASK_RUNNING")

    (tmp_path / "zookeeper").mkdir()
    with (
        running(tmp_path / "zookeeper") as zookeeper,
        contextlib.closing(ElectedCluster(tmp_path, zookeeper, "/mesos")) as cluster,
    ):
        cluster.command = spark.offerd
        flags = {"credentials": cluster.file("credentials", "spark sesame"), "authenticate_http_frameworks": True}
        first, second = cluster.add_master(**flags), cluster.add_master(**flags)
        agents = add_agents(cluster)
        settings = {"spark.mesos.principal": "spark", "spark.mesos.secret": "sesame"}
        with spark.application(tmp_path, cluster.url, settings) as run_job:
            run_job()
            eventually(lambda: executors() == ["0", "1"], PATIENCE)
            first.kill()
            run_job()
            eventually(second.leads, PATIENCE)
            cluster.expect_leader(second)
            eventually(lambda: any(it["connected"] for it in second.frameworks().values()), PATIENCE)
            eventually(lambda: executors() == ["0", "1"], PATIENCE)
            lost = [it for it in processes_under(agents[0].flags["work_dir"]) if it.name() == "java"]
            lost[0].kill()
            eventually(lambda: "2" in executors(), PATIENCE)
            run_job()
        assert len(second.frameworks("completed_frameworks")) == 1


def test_fine_grained_mode_on_the_executor_driver(spark, cluster):
    cluster.command = spark.offerd
    add_agents(cluster, cpus=2)
    settings = {"spark.mesos.coarse": "false", "spark.executor.extraClassPath": spark.classpath}
    with spark.application(cluster.directory, cluster.master.address, settings) as run_job:
        run_job()
        assert "TASK_FINISHED" in cluster.master.task_states("completed_tasks").values()


def test_cluster_mode_with_a_driver_that_fetches_the_classes(spark, cluster):
    def outputs():
        return "".join(file.read_text() for file in cluster.directory.glob("agent*/**/driver-*/runs/latest/stdout"))

    cluster.command = spark.offerd
    add_agents(cluster)
    cluster.file("spark-env.sh", re.search(r"^words=[^`]*", GUIDE.read_text(), re.MULTILINE)[0])
    claim, ports = claim_ports()
    variables, port = spark.variables | {"SPARK_DAEMON_CLASSPATH": spark.classpath}, str(next(ports))
    command = ["env", *map("=".join, variables.items()), spark.home / "bin" / "spark-class", DISPATCHER]
    command += "--master", f"mesos://{cluster.master.address}", "--host", "127.0.0.1", "--port", port
    dispatcher = DaemonProcess([*command, "--webui-port", str(next(ports))], cluster.directory / "dispatcher.log")
    with claim, contextlib.ExitStack() as stack:
        dispatcher.spawn()
        stack.callback(dispatcher.kill)
        eventually(
            lambda: cluster.master.frameworks() and "Started REST server" in dispatcher.log.read_text(), PATIENCE
        )
        settings = {f"spark.mesos.driverEnv.{name}": value for name, value in spark.variables.items()} | {
            "spark.master.rest.enabled": "true",
            "spark.mesos.executor.home": spark.home,
            "spark.mesos.driverEnv.SPARK_CONF_DIR": cluster.directory,
            "spark.mesos.uris": spark.classpath,
            "spark.driver.memory": "512m",
        }
        in_sandbox = f"--driver-class-path={Path(spark.classpath).name}"
        (jobs := cluster.directory / "jobs").write_text("\n")
        submit = spark.submit(f"127.0.0.1:{port}", settings, jobs, "--deploy-mode=cluster", in_sandbox)
        subprocess.run(submit, env=os.environ | spark.variables, check=True)
        eventually(lambda: SUMS in outputs(), PATIENCE, outputs)
        eventually(lambda: "TASK_FINISHED" in cluster.master.task_states("completed_tasks").values(), PATIENCE)
