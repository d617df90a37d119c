"""The Java drivers, with real daemons."""

import contextlib
import os
import shlex
import signal
import socket
import zipfile

import psutil
import pytest

from ha.zookeeper import Relay
from harness.cluster import USER, is_running
from harness.waiting import TIMEOUT, becomes, eventually, stays
from harness.wire import HOST
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints
from tls.site import Site

from .puppet import Puppet

RUNNING, ABORTED, STOPPED = "DRIVER_RUNNING", "DRIVER_ABORTED", "DRIVER_STOPPED"
AT_ONCE = pb.Filters(refuse_seconds=0)


def framework(**fields):
    return pb.FrameworkInfo(user="", name="puppet", **fields)


def register(driver, *arguments):
    driver.new(*arguments)
    assert driver.start() == RUNNING
    return driver.take("registered")[0]


def task_on(offer, name, **fields):
    resources = [pb.Resource(name="cpus", type=pb.Value.SCALAR, scalar={"value": 1}, role=offer.resources[0].role)]
    fields = fields or {"command": pb.CommandInfo(value="exec sleep 600")}
    return pb.TaskInfo(name=name, task_id={"value": name}, agent_id=offer.agent_id, resources=resources, **fields)


def next_update(driver, state):
    while (status := driver.take("statusUpdate")).state == pb.TASK_STARTING:
        pass
    assert status.state == state, status
    return status


def has(classpath, name):
    with zipfile.ZipFile(classpath.split(":")[1]) as mesos_jar:
        return f"org/apache/mesos/{name}.class" in mesos_jar.namelist()


def count(cluster, message):
    name = f"master/messages_{message}"
    return cluster.master.metrics(name)[name]


def test_a_scheduler_runs_a_task_on_an_executor_that_outlives_its_agent(cluster, jvm, classpath):
    agent = cluster.add_agent("cpus(web):2;mem(web):256;disk(web):64;ports(web):[31000-31001]")
    driver, executor = jvm(), Puppet(classpath, "Executor")
    driver.new(framework(role="web", checkpoint=True), cluster.master.address)
    assert (driver.join(), driver.reviveOffers(), driver.stop(), driver.abort()) == ("DRIVER_NOT_STARTED",) * 4
    assert (driver.start(), driver.start()) == (RUNNING, RUNNING)
    framework_id, master = driver.take("registered")
    assert master.port == cluster.master.port
    [offer] = driver.take("resourceOffers")
    assert {(it.role, len(it.reservations)) for it in offer.resources} == {("web", 0)}  # The old format.

    info = pb.ExecutorInfo(executor_id={"value": "e"}, command={"value": shlex.join(executor.command)})
    assert driver.launchTasks(offer.id, [task_on(offer, "t", executor=info, data=b"\0\xff")]) == RUNNING
    executor.accept()
    executor.new()
    assert executor.start() == RUNNING
    own, framework_info, agent_info = executor.take("registered")
    assert (own.executor_id.value, framework_info.user, agent_info.hostname) == ("e", USER, agent.hostname)
    task = executor.take("launchTask")
    assert task.data == b"\0\xff"
    executor.sendStatusUpdate(pb.TaskStatus(task_id=task.task_id, state=pb.TASK_RUNNING))
    status = next_update(driver, pb.TASK_RUNNING)
    with pytest.raises(RuntimeError, match="acknowledges updates itself"):
        driver.acknowledgeStatusUpdate(status)

    large = os.urandom(300_000)  # More than a pipe holds.
    driver.sendFrameworkMessage(info.executor_id, offer.agent_id, large)
    executor.sendFrameworkMessage(executor.take("frameworkMessage")[::-1])
    assert driver.take("frameworkMessage") == [info.executor_id, offer.agent_id, large[::-1]]

    agent.restart()
    assert executor.take("reregistered").hostname == agent.hostname
    driver.killTask(task.task_id)
    executor.sendStatusUpdate(pb.TaskStatus(task_id=executor.take("killTask"), state=pb.TASK_KILLED))
    executor.close()  # It exits at once, and without stopping its driver.
    next_update(driver, pb.TASK_KILLED)
    assert driver.take("executorLost") == [info.executor_id, offer.agent_id, 0]

    cluster.master.post("MARK_AGENT_GONE", agent_id={"value": agent.id})
    assert driver.take("slaveLost") == offer.agent_id
    assert (driver.stop(), driver.join(), driver.start(), driver.killTask(task.task_id)) == (STOPPED,) * 4
    assert list(cluster.master.frameworks("completed_frameworks")) == [framework_id.value]
    assert not driver.heard("error")


def executor_of(jvm, agent_socket, **variables):
    endpoint = f"{HOST}:{agent_socket.getsockname()[1]}"
    executor = jvm(
        "Executor", MESOS_AGENT_ENDPOINT=endpoint, MESOS_FRAMEWORK_ID="f", MESOS_EXECUTOR_ID="e", **variables
    )
    executor.new()
    assert executor.start() == RUNNING
    return executor


def test_an_executor_that_ignores_a_shutdown_is_killed_even_if_its_agent_is_gone(jvm):
    with socket.socket() as nobody:
        nobody.bind((HOST, 0))
        executor = executor_of(jvm, nobody, MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD="500ms")
        executor.take("shutdown")
    assert executor.process.wait(TIMEOUT) == -signal.SIGKILL


def test_an_executor_that_has_aborted_waits_with_its_exit_for_its_last_update(jvm):
    with socket.create_server((HOST, 0)) as silent_agent:
        executor = executor_of(jvm, silent_agent)
        executor.sendStatusUpdate(pb.TaskStatus(task_id={"value": "t"}, state=pb.TASK_FAILED))
        assert (executor.abort(), executor.join()) == (ABORTED, ABORTED)
        executor.close()
        stays(executor.process.poll, None, 0.8)  # The JVM's own exit takes 0.3 s.
    assert executor.process.wait(TIMEOUT) == 0


def test_an_executor_may_exit_in_the_callback_for_a_failed_start(jvm):
    executor = jvm("Executor", OFFERD_PYTHON="/no/python")
    executor.new()
    executor.exitIn("error")
    executor.send("start")
    assert executor.process.wait(TIMEOUT) == 3


def test_updates_wait_for_explicit_acknowledgements_and_tasks_outlive_a_failover(cluster, jvm):
    cluster.add_agent()
    driver, successor, address = jvm(), jvm(), cluster.master.address
    framework_id = register(driver, framework(failover_timeout=600), address, False)
    [offer] = driver.take("resourceOffers")
    launch = pb.Offer.Operation(type=pb.Offer.Operation.LAUNCH, launch={"task_infos": [task_on(offer, "t")]})
    driver.acceptOffers([offer.id], [launch], AT_ONCE)
    starting = driver.take("statusUpdate")
    stays(lambda: driver.heard("statusUpdate"), [], 0.3)
    driver.acknowledgeStatusUpdate(starting)
    driver.acknowledgeStatusUpdate(next_update(driver, pb.TASK_RUNNING))
    [offer] = driver.take("resourceOffers")

    driver.killTask(pb.TaskID(value="unknown"))
    driver.acknowledgeStatusUpdate(next_update(driver, pb.TASK_LOST))
    cluster.master.kill()
    driver.take("disconnected")
    assert driver.launchTasks([offer.id], [task_on(offer, "late")]) == RUNNING
    assert next_update(driver, pb.TASK_LOST).reason == pb.TaskStatus.REASON_MASTER_DISCONNECTED
    cluster.master.start()
    driver.take("reregistered")
    driver.take("resourceOffers")

    assert register(successor, framework(id=framework_id, failover_timeout=600), address) == framework_id
    assert driver.take("error") == "Framework failed over"
    assert (driver.join(), driver.stop(), driver.join()) == (ABORTED, ABORTED, STOPPED)
    successor.reconcileTasks([pb.TaskStatus(task_id={"value": "t"}, state=pb.TASK_STAGING)])
    next_update(successor, pb.TASK_RUNNING)
    assert successor.stop(True) == STOPPED
    becomes(lambda: cluster.master.frameworks()[framework_id.value]["connected"], False)
    assert cluster.master.task_states() == {"t": "TASK_RUNNING"}


def test_a_scheduler_that_was_cut_off_does_not_displace_its_successor(cluster, jvm):
    driver, successor, info = jvm(), jvm(), framework(failover_timeout=600)
    with contextlib.closing(Relay(cluster.master.port)) as relay:
        info.id.CopyFrom(register(driver, info, f"{HOST}:{relay.port}"))
        relay.cut()
        driver.take("reregistered")
        relay.down.clear()
        register(successor, info, cluster.master.address)
        relay.cut()
        assert driver.take("error") == "Framework failed over"
    assert cluster.master.frameworks()[info.id.value]["connected"] and not successor.heard("error")


def test_a_callback_that_throws_aborts_the_driver_and_its_update_is_not_acknowledged(cluster, jvm):
    cluster.add_agent()
    driver = jvm()
    framework_id = register(driver, framework(), cluster.master.address)
    driver.throwIn("statusUpdate")
    [offer] = driver.take("resourceOffers")
    driver.launchTasks([offer.id], [task_on(offer, "t")], AT_ONCE)
    assert (driver.join(), driver.reviveOffers()) == (ABORTED, ABORTED)
    assert "thrown on purpose" in (cluster.directory / "jvm.log").read_text()
    becomes(lambda: cluster.master.frameworks()[framework_id.value].get("offers", []), [])
    assert (count(cluster, "status_update_acknowledgement"), list(cluster.master.task_states())) == (0, ["t"])
    assert driver.stop() == ABORTED
    assert list(cluster.master.frameworks("completed_frameworks")) == [framework_id.value]


def test_roles_stay_suppressed_across_a_restart_of_the_master(cluster, jvm, classpath):
    cluster.add_agent()
    driver = jvm()
    info = framework(roles=["a", "b"], capabilities=[{"type": "MULTI_ROLE"}])
    info.id.CopyFrom(register(driver, info, ["a", "b"], cluster.master.address, True))
    driver.reviveOffers([])
    stays(lambda: driver.heard("resourceOffers"), [], 0.3)
    driver.reviveOffers(["b"])
    assert driver.take("resourceOffers")[0].allocation_info.role == "b"
    cluster.master.restart()
    [offer] = driver.take("resourceOffers")
    assert offer.allocation_info.role == "b"
    driver.suppressOffers()
    driver.declineOffer(offer.id, AT_ONCE)
    driver.requestResources([pb.Request()])
    stays(lambda: driver.heard("resourceOffers"), [], 0.3)
    if has(classpath, "scheduler/Protos$OfferConstraints"):
        driver.updateFramework(info, ["b"], OfferConstraints())
    driver.updateFramework(info, ["b"])
    assert driver.take("resourceOffers")[0].allocation_info.role == "a"
    info.user = "another"
    driver.updateFramework(info, [])
    assert "user" in driver.take("error")
    assert driver.join() == ABORTED


def test_a_credential_logs_in_over_tls_and_is_in_no_argument_list(jvm, tmp_path):
    with Site(tmp_path) as site:
        site.start_master("--no-jobs")
        principal, secret = site.admin.split(":")
        (address := tmp_path / "address").write_text(f"master@{site.master.address}\r\n")
        driver = jvm(LIBPROCESS_SSL_ENABLED="1", LIBPROCESS_SSL_CA_FILE=str(site.keys / "ca" / "ca.pem"))
        register(driver, framework(), f"file://{address}", pb.Credential(principal=principal, secret=secret))
        [child] = psutil.Process(driver.process.pid).children()
        assert secret not in str((child.cmdline(), child.environ()))
        assert principal.encode() in site.master.fetch("/frameworks", site.tls, auth=site.admin)[1]
        driver.new(framework(), site.master.address, pb.Credential(principal=principal, secret="wrong"))
        assert driver.run() == ABORTED
        assert driver.take("error").startswith("Master refused authentication")


def test_the_child_ignores_stray_output_and_signals_and_ends_with_its_jvm(cluster, jvm, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; print('stray', sys.stdin.read(), flush=True)")
    driver = jvm(PYTHONPATH=str(tmp_path))
    framework_id = register(driver, framework(failover_timeout=600), cluster.master.address)
    [child] = psutil.Process(driver.process.pid).children()
    child.send_signal(signal.SIGINT)
    child.terminate()
    driver.reviveOffers()
    becomes(lambda: count(cluster, "revive_offers"), 1)
    driver.close()
    assert driver.process.wait(TIMEOUT) == 0  # A running driver does not keep the JVM alive.
    eventually(lambda: not is_running(child.pid))
    becomes(lambda: cluster.master.frameworks()[framework_id.value]["connected"], False)
    assert "stray" in (tmp_path / "jvm.log").read_text()


def test_a_driver_that_cannot_start_says_why(jvm):
    driver = jvm()
    driver.new(framework(), "http://")
    assert (driver.start(), driver.join(), driver.stop()) == (ABORTED,) * 3
    assert "is not a master's address" in driver.take("error")
    driver = jvm(OFFERD_PYTHON="/no/python")
    driver.new(framework(), "http://")
    assert driver.run() == ABORTED
    assert "Set OFFERD_PYTHON" in driver.take("error")
