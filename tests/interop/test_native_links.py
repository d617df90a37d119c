"""Apache's own v0 driver loses no call when it has no link to the master, or gets a new one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time

import pytest

from access.test_machines import AGENT, MASTER, THIRD, Machine
from ha.zookeeper import ElectedCluster, running
from harness import wire
from harness.cluster import MESOS, OFFERD
from harness.messages import encode, ident
from harness.waiting import TIMEOUT, becomes, eventually
from offerd.wire.proto.scheduler_pb2 import Call

from .test_native_driver import ALICE, Native

pytestmark = pytest.mark.interop

CALLS = 100
FAILED_LINK = "Failed to link"

with_and_without = pytest.mark.parametrize("credential", [None, ALICE], ids=["closed", "credentials"])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def flags_for(cluster, credential):
    if credential is None:
        return {}
    return {"credentials": cluster.file("credentials", {"credentials": [credential]}), "authenticate_frameworks": True}


def check_every_call_is_served(driver, master_process):
    """Half of the calls are made while the master is paused."""
    names = [f"{time.monotonic()}-{it}" for it in range(CALLS)]
    for number, name in enumerate(names):
        if number == CALLS // 2:
            master_process.send_signal(signal.SIGSTOP)
        driver.do("reconcileTasks", [{"TaskStatus": {"task_id": ident(name), "state": "TASK_RUNNING"}}])
        time.sleep(0.005)  # Or the driver would add the next call to the connection that it is opening.
    master_process.send_signal(signal.SIGCONT)

    def answered():
        ids = (
            arguments[0]["task_id"]["value"] for callback, arguments in driver.heard[:] if callback == "statusUpdate"
        )
        return [it for it in ids if it in names]

    becomes(answered, names)


def start_before_master(stack, cluster, credential, **info):
    master, log = cluster.master, cluster.directory / "driver.log"
    master.kill()
    log.unlink(missing_ok=True)
    driver = stack.enter_context(contextlib.closing(Native(cluster.directory, master.address, credential, info)))
    eventually(lambda: FAILED_LINK in log.read_text())
    master.start()
    return driver


@with_and_without
def test_a_scheduler_that_starts_before_its_master(stack, cluster, credential):
    master = cluster.start_master(**flags_for(cluster, credential))
    agent = cluster.add_agent()
    info = {"failover_timeout": 3600, "checkpoint": True}
    driver = start_before_master(stack, cluster, credential, **info)
    framework_id, _ = driver.take("registered")
    teardown = Call(type=Call.TEARDOWN, framework_id=framework_id).SerializeToString()
    pid = master.get("/state")["frameworks"][0]["pid"]
    head = f"POST /master/mesos.scheduler.Call HTTP/1.1\r\nUser-Agent: libprocess/{pid}\r\n"
    master.pause()
    with socket.create_connection((wire.HOST, master.port)) as forger:
        forger.sendall(f"{head}Content-Length: {len(teardown)}\r\n\r\n".encode() + teardown)
    master.resume()
    check_every_call_is_served(driver, master.process)

    executor = {"executor_id": ident("executor"), "command": {"value": cluster.executor_command}}
    driver.launch(task={"executor": executor, "data": encode({})})
    driver.status("task", state="TASK_RUNNING")
    agent.pause()
    for number in range(CALLS):
        driver.do("sendFrameworkMessage", {"ExecutorID": ident("executor")}, {"SlaveID": ident(agent.id)}, f"{number}")
        time.sleep(0.005)
    agent.resume()
    assert [driver.take("frameworkMessage")[2] for _ in range(CALLS)] == [f"{it}" for it in range(CALLS)]

    driver.crash()
    successor = start_before_master(stack, cluster, credential, id=framework_id, **info)
    assert successor.take("registered")[0] == framework_id
    check_every_call_is_served(successor, master.process)
    becomes(master.task_states, {"task": "TASK_RUNNING"})


@with_and_without
def test_the_leader_changes(stack, tmp_path, credential):
    (tmp_path / "zookeeper").mkdir()
    zookeeper = stack.enter_context(running(tmp_path / "zookeeper"))
    cluster = stack.enter_context(contextlib.closing(ElectedCluster(tmp_path, zookeeper, "/mesos")))
    flags = flags_for(cluster, credential) | {"zk_session_timeout": "2secs"}
    leader, standby = (cluster.add_master(**flags) for _ in range(2))
    driver = Native(tmp_path, cluster.url, credential, {"failover_timeout": 3600})
    stack.enter_context(contextlib.closing(driver)).take("registered")
    for _ in range(2):  # The second successor has been restarted, and has stood by.
        leader.kill()
        cluster.expect_leader(standby)
        driver.take("registered")
        check_every_call_is_served(driver, standby.process)
        leader.start()
        leader, standby = standby, leader


@with_and_without
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_scheduler_on_another_machine(stack, tmp_path, credential):
    first, second = Machine(stack), Machine(stack)
    first.run("ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", str(second.holder.pid))
    for machine, addresses in ((first, [MASTER]), (second, [AGENT, THIRD])):
        steps = [*(f"address add {it}/24 dev cable" for it in addresses), "link set cable up", "link set lo up"]
        machine.run("sh", "-ec", ";".join(f"ip {step}" for step in steps))
    driver = Native(tmp_path, f"{MASTER}:5050", credential, {}, AGENT, second.inside)
    stack.enter_context(contextlib.closing(driver))
    eventually(lambda: FAILED_LINK in (tmp_path / "driver.log").read_text())
    (secrets := tmp_path / "secrets").write_text(json.dumps({"credentials": [ALICE]}))
    flags = [f"--work_dir={tmp_path}/master", "--no-hostname_lookup", f"--ip={MASTER}"]
    flags.append(f"--credentials={secrets}" if credential else "--allow_unauthenticated")
    master = first.start([*first.inside, *OFFERD, "master", *flags])
    framework_id, _ = driver.take("registered")
    check_every_call_is_served(driver, master)

    (call := tmp_path / "call").write_bytes(Call(type=Call.TEARDOWN, framework_id=framework_id).SerializeToString())
    pid = first.ask(f"{MASTER}:5050/state")[1].partition('"pid":"scheduler-')[2].partition('"')[0]
    forgery = (
        f"{MASTER}:5050/master/mesos.scheduler.Call",
        "-A",
        f"libprocess/scheduler-{pid}",
        "--data-binary",
        f"@{call}",
    )
    assert pid.partition("@")[2].startswith(AGENT)
    assert [second.ask(*forgery, "--interface", it)[0] for it in (AGENT, THIRD)] == [403, 403]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can end a connection of another process")
def test_an_agent_of_mesos_that_has_lost_its_link_gets_a_new_one(cluster):
    """Until then it hangs up after each message, as a scheduler's driver does."""
    master = cluster.start_master(agent_ping_timeout="200ms", max_agent_ping_timeouts=int(TIMEOUT * 5))
    agent = cluster.add_agent(command=MESOS)
    subprocess.run(["ss", "-K", "dst", master.address], check=True)
    eventually(lambda: "reregistered_time" in master.agents()[agent.id])
    cluster.subscribe().run(agent, "task")
