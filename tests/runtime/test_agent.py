"""The runtime as a framework meets it, through a master and `offerd agent`."""

import subprocess
from pathlib import Path

import psutil

from harness import messages as m
from harness.cluster import OFFERD, is_running
from harness.waiting import eventually

from .test_images import docker
from .test_isolation import hog


def task(agent, name, script, *more, uris=(), **fields):
    ids = {"name": name, "task_id": m.ident(name), "agent_id": m.ident(agent.id)}
    command = {"value": script, "uris": [{"value": uri} for uri in uris]}
    return ids | {"resources": [m.cpus(1), m.mem(32), *more], "command": command, **fields}


def sandbox(agent, framework, name):
    return Path(
        agent.flags["work_dir"], "slaves", agent.id, "frameworks", framework.id, "executors", name, "runs/latest"
    )


def test_limitations_have_their_reasons(cluster, machine):
    machine.require("memory")
    agent, framework = cluster.add_agent(container_disk_watch_interval="100ms"), cluster.subscribe()
    framework.launch(
        agent,
        task(agent, "mem", hog(100)),
        task(agent, "burst", hog(100), limits={"mem": {"value": 128}}),
        task(agent, "disk", "head -c 3M /dev/zero > file; sleep 100", m.disk(2)),
    )
    framework.update("mem", state="TASK_FAILED", reason="REASON_CONTAINER_LIMITATION_MEMORY")
    framework.update("disk", state="TASK_FAILED", reason="REASON_CONTAINER_LIMITATION_DISK")
    framework.update("burst", state="TASK_FINISHED")


def test_kill_during_a_hung_fetch_gives_one_update_and_frees_all(cluster, web):
    agent, framework = cluster.add_agent(), cluster.subscribe()
    framework.launch(agent, task(agent, "t", "true", uris=[f"{web.url}/hang"]))
    eventually(lambda: web.hits["/hang"])
    _reaper, _supervisor, fetcher = psutil.Process(agent.process.pid).children(recursive=True)
    framework.kill("t")
    framework.update("t", state="TASK_KILLED")
    assert not is_running(fetcher.pid)
    framework.expect_offered(agent, cpus=4, mem=4096)
    assert [state for state in framework.states("t") if state != "TASK_STARTING"] == ["TASK_KILLED"]


def test_fetch_outlasts_the_supervisor_and_is_counted_once(cluster, web):
    agent, framework = cluster.add_agent(), cluster.subscribe()
    framework.launch(agent, task(agent, "t", "true", uris=[f"{web.url}/hang"]))
    eventually(lambda: web.hits["/hang"])
    _reaper, supervisor, _fetcher = psutil.Process(agent.process.pid).children(recursive=True)
    supervisor.kill()
    framework.kill("t")
    framework.update("t", state="TASK_KILLED")
    assert list(agent.metrics("containerizer/fetcher/task_fetches_failed").values()) == [1]


def test_group_that_fails_before_it_has_a_sandbox_frees_all(cluster):
    agent, framework = cluster.add_agent("cpus:4;mem:512;disk(db):100"), cluster.subscribe("db")
    clashing = [m.volume(name, 8, m.static("db")) for name in ("v1", "v2")]
    names = {"executor_id": m.ident("pod"), "framework_id": m.ident(framework.id)}
    executor = {"type": "DEFAULT", "resources": [m.cpus(0.1), m.mem(32), m.disk(32, m.static("db"))], **names}
    group = {"tasks": [task(agent, "a", "true", *clashing), task(agent, "b", "true")]}
    launch = m.operation("LAUNCH_GROUP", executor=executor, task_group=group)
    framework.accept(framework.offers(cpus=4), m.create(*clashing), launch)
    for name in "ab":
        assert "are both wanted at 'data'" in framework.update(name, state="TASK_FAILED")["message"]
    framework.expect_offered(cpus=4)


def test_image_to_spare_from_pruning_needs_a_sound_name(cluster):
    agent = cluster.add_agent()

    def prune(*images):
        call = {"type": "PRUNE_IMAGES", "prune_images": {"excluded_images": images}}
        return agent.request("POST", "/api/v1", call)

    refusal = prune({"type": "DOCKER", "docker": {"name": "a b"}})
    assert (refusal.status, b"'a b' is not the name of an image" in refusal.body) == (400, True)
    assert prune({"type": "DOCKER", "docker": {"name": "app"}}, {"type": "APPC", "appc": {"name": "x"}}).status == 200


def test_image_and_uris_reach_the_task(cluster, registry, web):
    agent, framework, image = cluster.add_agent(), cluster.subscribe(), registry.push("app")
    framework.launch(
        agent,
        task(agent, "t", "cat /etc/release $MESOS_SANDBOX/file", uris=[f"{web.url}/file"], container=docker(image)),
    )
    framework.update("t", state="TASK_FINISHED")
    assert (sandbox(agent, framework, "t") / "stdout").read_text() == "inside\ncontent\n"


def test_run_and_exec_in_an_image(cluster, registry):
    cluster.add_agent()
    master, image = f"--master={cluster.master.address}", registry.push("app")
    run = [*OFFERD, "run", master, "--name=job", f"--image={image}", "sh", "-c", "cat /etc/release; sleep 100"]
    with subprocess.Popen(run, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"inside\n"
            command = [
                *OFFERD,
                "exec",
                master,
                "-t",
                "--env=A=b",
                "job",
                "sh",
                "-c",
                "echo $A; cat /etc/release; exit 3",
            ]
            done = subprocess.run(command, capture_output=True, timeout=60)
            assert (done.stdout.split(), done.returncode) == ([b"b", b"inside"], 3)
        finally:
            job.terminate()


def test_agent_without_cgroups_runs_tasks_and_says_so_once(cluster, tmp_path):
    agent, framework = cluster.add_agent(cgroups_hierarchy=str(tmp_path)), cluster.subscribe()
    framework.launch(agent, task(agent, "a", hog(100)), task(agent, "b", "true"))
    framework.update("a", state="TASK_FINISHED")
    framework.update("b", state="TASK_FINISHED")
    [line] = [line for line in agent.log.read_text().splitlines() if "not enforced" in line]
    assert "cpu,memory,pids" in line


def test_run_loses_no_output_where_logs_are_rotated(cluster):
    cluster.add_agent(container_log_max_size="4KB", container_log_max_files=1)
    command = [*OFFERD, "run", "--master", cluster.master.address, "--", "seq", "100000"]
    assert subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.count(b"\n") == 100000
