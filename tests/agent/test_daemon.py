"""`offerd agent` as a process, with real tasks."""

import http.client
import os
import pwd
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import messages as m
from harness.cluster import OFFERD, is_running
from harness.waiting import becomes, eventually
from offerd.wire import recordio
from offerd.wire.proto.executor_pb2 import Call, Event

from .tasks import WAIT_FOR_GO, command_task, latest, output, sandbox, start


def test_commands_run_as_given_and_their_output_stays_readable(cluster):
    agent = cluster.add_agent(executor_environment_variables={"SITE": "north"})
    framework = cluster.subscribe("web")
    variables = {"variables": [{"name": "COLOUR", "value": "téal $x"}]}
    script = 'echo "$COLOUR $SITE $MESOS_ALLOCATION_ROLE ${PYTEST_CURRENT_TEST-clean}"; echo oops >&2; exit 3'
    framework.launch(
        agent,
        command_task(agent, "shell é", script, environment=variables),
        command_task(agent, "argv", "printf", shell=False, arguments=["printf", "%s|", "a b", "$HOME"]),
        command_task(agent, "absent", "no-such-program", shell=False),
    )
    assert framework.update("shell é", state="TASK_FAILED")["message"] == "Command exited with status 3"
    assert output(agent, framework, "shell é") == "téal $x north web clean\n"
    assert output(agent, framework, "shell é", "stderr") == "oops\n"
    framework.update("argv", state="TASK_FINISHED")
    assert agent.request("GET", f"/files/download?path={latest(framework, 'argv')}/stdout").body == b"a b|$HOME|"
    assert agent.get("/files/read", path=f"{latest(framework, 'argv')}/stdout") == {"offset": 10, "data": ""}
    listed = agent.query("LIST_FILES", path=latest(framework, "argv"))["file_infos"]
    assert [(info["path"].rpartition("/")[2], info["size"]) for info in listed] == [("stderr", 0), ("stdout", 10)]
    assert "No such file or directory: 'no-such-program'" in framework.update("absent", state="TASK_FAILED")["message"]
    becomes(lambda: len(agent.task_states("completed_tasks")), 3)
    [done] = agent.get("/state")["completed_frameworks"]
    assert sorted(len(executor["completed_tasks"]) for executor in done["completed_executors"]) == [1, 1, 1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch user")
def test_task_runs_as_its_user_and_can_write_its_sandbox_and_volume(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe("db", user="nobody")
    data = m.volume("v1", 8, m.dynamic("db"))
    task = command_task(agent, "t", "touch made && id -u && id -G", [m.cpus(1), m.mem(32), data])
    stranger = command_task(agent, "stranger", "true", user="no-such-user")
    operations = m.reserve(m.disk(8, m.dynamic("db"))), m.create(data), m.launch(task, stranger)
    framework.accept(framework.offers(cpus=4), *operations)
    framework.update("t", state="TASK_FINISHED")
    nobody = pwd.getpwnam("nobody")
    assert output(agent, framework, "t") == f"{nobody.pw_uid}\n{nobody.pw_gid}\n"
    assert Path(agent.flags["work_dir"], "volumes/roles/db/v1").stat().st_uid == nobody.pw_uid
    assert "'no-such-user' does not exist" in framework.update("stranger", state="TASK_FAILED")["message"]


def test_shared_volume_is_seen_by_two_tasks_at_once(cluster):
    agent = cluster.add_agent("cpus:2;mem:512;disk(db):100")
    framework = cluster.subscribe("db", capabilities=["SHARED_RESOURCES"])
    data = m.volume("v1", 8, m.static("db")) | {"shared": {}}
    resources = [m.cpus(1), m.mem(32), data]
    tasks = [
        command_task(agent, "waiter", f"cd data; {WAIT_FOR_GO}", resources),
        command_task(agent, "writer", "touch data/go", resources),
    ]
    framework.accept(framework.offers(cpus=2), m.create(data), m.launch(*tasks))
    framework.update("waiter", state="TASK_FINISHED")
    framework.call("TEARDOWN")
    becomes(cluster.master.task_states, {})
    assert cluster.master.post("DESTROY_VOLUMES", agent_id=m.ident(agent.id), volumes=[data]) == 202
    becomes(lambda: list(Path(agent.flags["work_dir"], "volumes").glob("*/*/*")), [])


def test_kill_escalates_and_the_sandbox_is_collected(cluster):
    agent = cluster.add_agent(gc_delay="1secs")
    framework = cluster.subscribe()
    start(framework, agent, "t", "trap '' TERM; sleep 100 & echo $!; wait")
    child = int(eventually(lambda: output(agent, framework, "t")))
    framework.kill("t", kill_policy={"grace_period": {"nanoseconds": m.SECOND // 5}})
    assert framework.update("t", state="TASK_KILLED")["message"] == "Command terminated with signal Killed"
    becomes(lambda: is_running(child), False)
    becomes(lambda: list(Path(agent.flags["work_dir"], "slaves").iterdir()), [])


def test_restart_finds_running_tasks_and_the_ends_of_the_others(cluster):
    agent = cluster.add_agent(recovery_timeout="1mins")
    framework = cluster.subscribe(checkpoint=True)
    pids = {name: start(framework, agent, name, f"{WAIT_FOR_GO}; exit 7") for name in ("during", "after")}
    framework.decline(framework.offers(cpus=3.8))
    careless = cluster.subscribe()
    unkept = start(careless, agent, "t", "sleep 100")
    agent.kill()
    becomes(lambda: is_running(unkept), False)
    (sandbox(agent, framework, "during") / "go").touch()
    becomes(lambda: is_running(pids["during"]), False)
    agent.flags |= {"attributes": "rack:new", "resources": agent.flags["resources"].replace("31099", "32000")}
    agent.start()
    assert framework.update("during", state="TASK_FAILED")["message"] == "Command exited with status 7"
    assert is_running(pids["after"])
    (sandbox(agent, framework, "after") / "go").touch()
    assert framework.update("after", state="TASK_FAILED")["message"] == "Command exited with status 7"


def test_task_that_kills_its_parent_harms_no_other(cluster):
    agent, framework = cluster.add_agent(), cluster.subscribe()
    start(framework, agent, "t", "until [ -e go ]; do sleep 0.02; done; echo done; exit 7")
    start(framework, agent, "killer", "kill $PPID; kill -9 $PPID")
    framework.update("killer", state="TASK_FINISHED")
    (sandbox(agent, framework, "t") / "go").touch()
    assert framework.update("t", state="TASK_FAILED")["message"] == "Command exited with status 7"
    assert (sandbox(agent, framework, "t") / "stdout").read_text() == "done\n"


def test_sigterm_leaves_checkpointed_tasks_and_sigusr1_leaves_nothing(cluster):
    agent = cluster.add_agent(recovery_timeout="1mins")
    framework = cluster.subscribe(checkpoint=True)
    pid = start(framework, agent, "t", "sleep 100")
    supervisor = psutil.Process(pid).ppid()
    agent.signal(signal.SIGTERM)
    assert (agent.process.wait(20), is_running(pid)) == (0, True)
    agent.start()
    agent.signal(signal.SIGUSR1)
    assert (agent.process.wait(20), is_running(pid), is_running(supervisor)) == (0, False, False)
    becomes(cluster.master.agents, {})


def test_missing_executor_is_explained(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    broken = framework.executor(command={"value": "./absent-executor"})
    framework.launch(agent, framework.task(agent, "t", executor=broken))
    assert "absent-executor" in framework.update("t", state="TASK_FAILED")["message"]


def test_executor_api_in_protobuf(cluster):
    agent = cluster.add_agent(http_heartbeat_interval="300ms")
    framework = cluster.subscribe()
    framework.launch(agent, framework.task(agent, "t", executor=framework.executor(command={"value": "sleep 100"})))
    becomes(lambda: agent.task_states("queued_tasks"), {"t": "TASK_STAGING"})

    def post(**fields):
        call = Call(framework_id={"value": framework.id}, executor_id={"value": "executor"}, **fields)
        connection = http.client.HTTPConnection(agent.address, timeout=20)
        headers = dict.fromkeys(("Content-Type", "Accept"), "application/x-protobuf")
        connection.request("POST", "/api/v1/executor", call.SerializeToString(), headers)
        return connection.getresponse()

    stream, decoder, events = post(type="SUBSCRIBE", subscribe={}), recordio.Decoder(), []
    status = {"task_id": {"value": "t"}, "state": "TASK_FINISHED", "source": "SOURCE_EXECUTOR"}
    assert post(type="UPDATE", update={"status": status}).status == 400
    assert post(type="HEARTBEAT").status == 202
    assert post(type="UPDATE", update={"status": status | {"uuid": b"F" * 16}}).status == 202
    while Event.ACKNOWLEDGED not in events:
        events += [Event.FromString(record).type for record in decoder.feed(stream.read1())]
    assert [it for it in events if it != Event.HEARTBEAT] == [Event.SUBSCRIBED, Event.LAUNCH, Event.ACKNOWLEDGED]
    while events.count(Event.HEARTBEAT) < 3:  # They keep an idle stream open through a proxy.
        events += [Event.FromString(record).type for record in decoder.feed(stream.read1())]
    framework.update("t", state="TASK_FINISHED")


def test_calls_are_answered_or_refused_by_name(cluster):
    agent = cluster.add_agent()
    agent.wait_until_it_knows_its_id()
    for name in (
        "VERSION",
        "FLAGS",
        "AGENT",
        "STATE",
        "FRAMEWORKS",
        "EXECUTORS",
        "TASKS",
        "OPERATIONS",
        "LOGGING_LEVEL",
    ):
        assert agent.post(f"GET_{name}") == 200
    assert {"name": "slave/registered", "value": 1} in agent.query("GET_METRICS", timeout={"nanoseconds": 1})["metrics"]
    assert agent.query("GET_TASKS")["launched_tasks"] == []
    unknown_caller = {"type": "SUBSCRIBE", "subscribe": {}, "framework_id": m.ident("F"), "executor_id": m.ident("e")}
    for path, body, status, cause in [
        ("/api/v1", {}, 400, b"type"),
        ("/api/v1", {"type": "READ_FILE"}, 400, b"read_file"),
        ("/api/v1", {"type": "READ_FILE", "read_file": {"path": str(agent.log), "offset": 0}}, 404, b"sandbox"),
        ("/api/v1", {"type": "LIST_FILES", "list_files": {"path": agent.flags["work_dir"]}}, 404, b"sandbox"),
        ("/api/v1", {"type": "ADD_RESOURCE_PROVIDER_CONFIG"}, 501, b"no resource providers"),
        ("/api/v1/executor", {"type": "SUBSCRIBE"}, 400, b"executor_id"),
        ("/api/v1/executor", unknown_caller, 400, b"Framework cannot be found"),
        ("/files/read?path=x&offset=-5", {}, 400, b"offset"),
        ("/files/browse", {}, 400, b"path"),
    ]:
        response = agent.request("POST", path, body)
        assert (response.status, cause in response.body) == (status, True), (path, body, response.body)
    assert "Traceback" not in agent.log.read_text()


def test_monitors_see_a_running_task(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    pid = start(framework, agent, "t", "sleep 100")
    [container], [measured] = agent.get("/containers"), agent.get("/monitor/statistics")
    assert (container["executor_id"], container["status"]["executor_pid"]) == ("t", pid)
    assert (measured["framework_id"], measured["statistics"]["cpus_limit"]) == (framework.id, 0.1)
    assert agent.get("/containers", container_id="other") == []
    assert agent.metrics("slave/tasks_running", "slave/cpus_used") == {"slave/tasks_running": 1, "slave/cpus_used": 0.1}
    assert sandbox(agent, framework, "t").samefile(agent.get("/files/debug")[latest(framework, "t")])


def test_credential_is_proved_again_to_a_restarted_master(cluster):
    secrets = {"credentials": [{"principal": "agent", "secret": "open"}]}
    master = cluster.start_master(credentials=cluster.file("all", secrets), authenticate_agents=True)
    agent = cluster.add_agent(credential=cluster.file("right", secrets["credentials"][0]))
    agent.wait_until_it_knows_its_id()
    master.restart()
    becomes(lambda: list(master.agents()), [agent.id])
    impostor = cluster.new_agent(credential=cluster.file("wrong", {"principal": "agent", "secret": "shut"}))
    impostor.spawn()
    assert impostor.process.wait(20) == 1
    assert "refused authentication" in impostor.log.read_text()


@pytest.mark.parametrize("flag", ["--resources=cpus:lots", "--attributes=rack", "--isolation=network/ports"])
def test_bad_flag_gets_one_line_and_changes_nothing(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        master = f"--master=127.0.0.1:{silent.getsockname()[1]}"
        command = [*OFFERD, "agent", master, "--port=0", f"--work_dir={tmp_path}/work", flag]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    [line] = result.stderr.splitlines()
    assert (result.returncode != 0, flag.partition("=")[0] in line, list(tmp_path.iterdir())) == (True, True, [])
