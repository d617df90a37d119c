"""Apache's own v0 driver, which Chronos, Storm, Marathon and Spark all load."""

import json
import os
import subprocess
import threading
from pathlib import Path

import pytest

from harness.cluster import MESOS, USER
from harness.messages import cpus, encode, ident, mem
from harness.waiting import becomes, eventually

from .installs import CLIENTS, interpreter, user_base

pytestmark = pytest.mark.interop

ALICE = {"principal": "alice", "secret": "rabbit hole"}


class Native:
    def __init__(self, directory, master, credential, info, ip="127.0.0.1", inside=()):
        """`inside` is the command that enters its network namespace."""
        library = Path(subprocess.check_output([*MESOS, "library"], text=True).strip())
        settings = {
            "PYTHONUSERBASE": str(user_base("2.7", "mesos.interface==1.11.0", "protobuf==3.17.3")),
            "LD_LIBRARY_PATH": str(library.parent),
            "LIBPROCESS_IP": ip,
        }
        arguments = [json.dumps(it) for it in ({"user": USER, "name": "native", **info}, credential) if it]
        command = [*inside, interpreter("2.7"), CLIENTS / "native_driver.py", library, master, *arguments]
        with (directory / "driver.log").open("ab") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.heard = []
        threading.Thread(target=lambda: self.heard.extend(map(json.loads, self.process.stdout)), daemon=True).start()

    def do(self, method, *arguments):
        print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)

    def take(self, callback, where=lambda *arguments: True):
        def find():
            return next((it for it in self.heard[:] if it[0] == callback and where(*it[1])), None)

        found = eventually(find, explain=lambda: f"no such {callback} in {self.heard}")
        self.heard.remove(found)
        return found[1]

    def status(self, task_id, **fields):
        wanted = {"task_id": ident(task_id), **fields}.items()
        return self.take("statusUpdate", lambda status: wanted <= status.items())[0]

    def launch(self, **tasks):
        offer = self.take("resourceOffers")[0][0]
        common = {"slave_id": offer["slave_id"], "resources": [cpus(0.5), mem(64)]}
        infos = [{"TaskInfo": {"name": name, "task_id": ident(name), **common, **it}} for name, it in tasks.items()]
        self.do("launchTasks", {"OfferID": offer["id"]}, infos, {"Filters": {"refuse_seconds": 0}})

    def crash(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.crash()
        self.process.stdin.close()
        self.process.stdout.close()


@pytest.fixture
def start_driver(cluster):
    credentials = cluster.file("credentials", {"credentials": [ALICE]})
    cluster.start_master(credentials=credentials, authenticate_frameworks=True, authenticate_agents=True)
    started = []

    def start(credential=ALICE, **info):
        started.append(Native(cluster.directory, cluster.master.address, credential, info))
        return started[-1]

    yield start
    for driver in started:
        driver.close()


def add_agent(cluster, command=None):
    credential = cluster.file("credential", ALICE)
    return cluster.add_agent(command=command, credential=credential, authentication_backoff_factor="10ms")


@pytest.mark.parametrize(
    ("credential", "complaint"), [(None, "is not authenticated"), (ALICE | {"secret": "no"}, "refused authentication")]
)
def test_it_is_refused_without_the_secret(cluster, start_driver, credential, complaint):
    assert complaint in start_driver(credential).take("error")[0]
    assert cluster.master.frameworks() == {}


def test_commands_run(cluster, start_driver, tmp_path):
    add_agent(cluster)
    driver = start_driver()
    driver.launch(good={"command": {"value": f"echo done > {tmp_path}/out"}}, bad={"command": {"value": "exit 3"}})
    driver.status("good", state="TASK_FINISHED")
    assert "3" in driver.status("bad", state="TASK_FAILED")["message"]
    assert (tmp_path / "out").read_text() == "done\n"
    becomes(cluster.master.task_states, {})  # Only acknowledged tasks leave the list.


@pytest.mark.parametrize("agent_command", [None, MESOS], ids=["offerd_agent", "mesos_agent"])
def test_a_task_outlives_its_scheduler(cluster, start_driver, agent_command):
    agent = add_agent(cluster, agent_command)
    first = start_driver(failover_timeout=3600)
    framework_id, _ = first.take("registered")
    executor = {"executor_id": ident("executor"), "command": {"value": cluster.executor_command}}
    first.launch(task={"executor": executor, "data": encode({})})
    first.status("task", state="TASK_RUNNING")
    first.crash()
    becomes(lambda: cluster.master.frameworks()[framework_id["value"]]["connected"], False)

    second = start_driver(failover_timeout=3600, id=framework_id)
    second.take("resourceOffers")
    second.do("reconcileTasks", [])
    assert second.status("task", reason="REASON_RECONCILIATION")["state"] == "TASK_RUNNING"
    second.do("sendFrameworkMessage", {"ExecutorID": ident("executor")}, {"SlaveID": ident(agent.id)}, "hello")
    assert second.take("frameworkMessage") == [ident("executor"), ident(agent.id), "hello"]

    third = start_driver(failover_timeout=3600, id=framework_id)
    assert second.take("error") == ["Framework failed over"]
    third.take("registered")
    third.do("killTask", {"TaskID": ident("task")})
    third.status("task", state="TASK_KILLED")
    third.do("stop")
    becomes(cluster.master.frameworks, {})


def test_declining_suppressing_and_reviving(cluster, start_driver):
    add_agent(cluster)
    driver = start_driver()
    ((offer,),) = driver.take("resourceOffers")
    driver.do("suppressOffers")
    driver.do("declineOffer", {"OfferID": offer["id"]}, {"Filters": {"refuse_seconds": 3600}})
    becomes(lambda: cluster.master.get("/state")["frameworks"][0]["offers"], [])
    driver.do("reviveOffers")
    assert driver.take("resourceOffers")[0][0]["resources"] == offer["resources"]
