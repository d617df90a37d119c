"""The commands of the jobs framework, beyond what the guides show. They run in this process, to be quick."""

import asyncio
import json
import socket
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

import offerd
from harness.waiting import eventually
from offerd.cli import main
from offerd.cli.completion import live_names
from offerd.client.jobs.definitions import check_name
from offerd.client.workloads.logs import MAX_READ
from offerd.net.client import ClientConnection


@pytest.fixture
def run(jobs_cluster, monkeypatch, capfd):
    monkeypatch.setenv("OFFERD_MASTER", jobs_cluster.address)

    def run(line, *more, status=0):
        found, (stdout, stderr) = main([*line.split(), *map(str, more)]) or 0, capfd.readouterr()
        assert found == status, stderr
        return SimpleNamespace(out=stdout, err=stderr)

    return run


def test_attempts_and_their_logs(run):
    script = "echo $OFFERD_TASK_INDEX.$OFFERD_TASK_ATTEMPT; printf oops >&2; exit $((OFFERD_TASK_INDEX * 7))"
    job = run("submit --count 2 --retries 1 --backoff 0 sh -c", script).out.strip()
    assert "1 of 2 tasks" in run("wait", job, status=7).err
    assert vars(run("logs", job)) == {"out": "0.1\n1.2\n", "err": "oopsoops"}
    assert run(f"logs {job}:1 --attempt 1 --prefix").out == "[1] 1.1\n"
    assert run("logs --failed", job).out == "1.2\n"
    assert "no task 0 has failed" in run(f"logs {job}:0 --failed", status=5).err
    assert "was skipped" in run("submit --after", job, "true").err
    assert "has no task 2" in run(f"logs {job}:2", status=5).err
    failed = json.loads(run("jobs --json --failed", job).out)["attempts"]
    assert [(it["index"], it["number"], it["exit_code"]) for it in failed] == [(1, 2, 7), (1, 1, 7)]


def test_many_logs_come_in_order_over_few_connections(run, monkeypatch):
    script = "seq $((OFFERD_TASK_INDEX == 3 ? 100000 : OFFERD_TASK_INDEX))"
    job = run("submit --wait --count 30 --cpus 0.1 sh -c", script).out.strip()
    dial, dialled = ClientConnection.dial, []
    monkeypatch.setattr(ClientConnection, "dial", lambda url, tls: dialled.append(url) or dial(url, tls))
    assert run("logs", job).out.split() == [str(it + 1) for at in range(30) for it in range(100000 if at == 3 else at)]
    assert len(dialled) <= MAX_READ + 2  # One is to the master, and the long log uses one up.


def test_jobs_that_are_cancelled_together_are_not_skipped(run):
    jobs = [run("submit --mem 1T true").out.strip()]
    for _ in range(3):
        jobs.append(run("submit --after", jobs[-1], "true").out.strip())
    assert "'absent'" in run("cancel --yes absent gone", *jobs, status=5).err
    run("cancel --yes", *jobs)
    assert run("wait", *jobs, status=1).err.count("was cancelled") == 4


def test_following_shows_tasks_that_start_later(run):
    job = run("submit --count 3 --max-running 1 sh -c", "sleep 0.2; echo $OFFERD_TASK_INDEX").out.strip()
    assert sorted(run("logs --follow", job).out.split()) == ["0", "1", "2"]


def test_a_job_that_waits_has_the_masters_cause(run, jobs_cluster):
    submitted = run("submit --name huge --mem 1T true")
    assert submitted.out.strip().isdigit() and "no agent is large enough" in submitted.err
    eventually(lambda: "no matching agent has more" in run("jobs --state active").out)
    assert "no matching agent has more" in run("why huge").out
    assert "huge" in live_names("job", "hu", SimpleNamespace(master=jobs_cluster.address))
    assert "Stopped waiting" in run("wait huge --timeout 0.1", status=125).err
    run("cancel huge", status=9)
    run("cancel huge absent --yes", status=5)
    assert "Cancelled" in run("cancel huge --yes").out
    assert "was cancelled" in run("wait huge", status=1).err


def test_kill_and_teardown_name_cancel(run):
    job = run("submit --name sleeper sleep 600").out.strip()
    [task] = eventually(lambda: json.loads(run("ps --json --state running --search sleeper").out))
    assert "offerd cancel" in run("teardown", task["framework_id"], status=9).err
    assert f"offerd cancel {job}" in run("kill --yes", job, status=7).err
    assert "has no task 1" in run("kill --yes sleeper:1", status=5).err
    assert run("exec sleeper:0 printenv OFFERD_JOB_ID").out == f"{job}\n"
    killed = run(f"kill --yes {job}:0")
    assert "offerd cancel" in killed.err and task["id"] in killed.out
    run("wait sleeper", status=143)


def test_a_command_that_names_a_local_file_is_told_to_upload_it(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.sh").write_text("true")
    assert "--upload ." in run("submit --wait cat train.sh", status=1).err
    assert not run("submit --wait --upload . sh train.sh").err


def test_a_refused_name_is_told_how_to_start():
    with pytest.raises(offerd.OfferdError, match="a letter or a digit first"):
        check_name("_nightly")


def test_why_names_all_that_it_has_looked_for(run):
    assert run("why absent", status=5).err.startswith("offerd why: No job, service, framework or role is called")


def test_a_file_with_a_mistake_changes_nothing(run, tmp_path):
    (file := tmp_path / "f.toml").write_text(
        "service.early.command = ['true']\njob.late = {command = ['true'], after = ['x']}"
    )
    assert "f.toml, line 2, job.late.after" in run("apply", file, status=7).err
    file.write_text("\n[service.db]\ncommand = ['true']\npersistent_volume = 'data'\npersistent_size = 1")
    assert "f.toml, line 2, service.db: A `persistent_volume`" in run("apply", file, status=7).err
    assert json.loads(run("services --json").out) == []


def test_an_update_without_room_names_stop_first(run, tmp_path):
    text = "service.lone = {command = ['sleep', '%d'], one_per = 'hostname', count = %d, cpus = 0.1, min_healthy = 0}"
    count = len(json.loads(run("agents --json").out))
    (file := tmp_path / "f.toml").write_text(text % (600, count))
    run("apply --wait", file)
    file.write_text(text % (601, count))
    run("apply", file)
    eventually(lambda: "unless stop_first = true" in run("services lone").out)
    run("remove lone --yes")


@asynccontextmanager
async def losing_answers(address):
    """A proxy that passes each change on, and hangs up in place of every other answer."""

    async def serve(reader, writer):
        host, port = address.split(":")
        upstream_reader, upstream = await asyncio.open_connection(host, port)
        is_lost = False

        async def pass_requests():
            nonlocal is_lost
            while data := await reader.read(1 << 16):
                if data.startswith(b"POST") and (path := data.split()[1]) not in lost:
                    is_lost = True
                    lost.append(path)
                upstream.write(data)
            upstream.close()

        requests = asyncio.create_task(pass_requests())
        try:
            while (data := await upstream_reader.read(1 << 16)) and not is_lost:
                writer.write(data)
        finally:
            requests.cancel()
            writer.close()
            upstream.close()

    lost = []
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", lost


def test_a_change_whose_answer_is_lost_is_made_once(jobs_cluster):
    def manifest(version):
        service = offerd.ServiceDefinition(command=["sleep", f"60{version}"], cpus=0.1, min_healthy=0, stop_delay=0)
        return offerd.Manifest(
            {"lossy": service}, {"timed": offerd.JobDefinition(command=["true"], schedule="@yearly")}
        )

    async def work():
        async with losing_answers(jobs_cluster.address) as (address, lost), offerd.JobsClient(address) as client:
            before = (await client.jobs()).total
            await client.wait((await client.submit(offerd.BatchJob(command=["true"]), name="once")).id)
            await client.resubmit("once")
            for version in (1, 2, 3):
                await client.apply(manifest(version))
                await client.wait_for_service("lossy", version)
            assert (await client.rollback("lossy")).version == 2
            await client.trigger("timed")
            await client.remove("timed")
            assert ((await client.jobs()).total - before, len(lost)) == (3, 6)
            await client.remove("lossy")
            await client.wait_for_removal("lossy")

    asyncio.run(work())


def test_a_refusal_has_only_the_jobs_frameworks_words(jobs_cluster):
    async def work():
        async with offerd.JobsClient(jobs_cluster.address) as client:
            await client.job("absent")

    with pytest.raises(offerd.NotFoundError, match=r"^There is no job 'absent'"):
        asyncio.run(work())


def test_a_wait_outlasts_the_master(jobs_cluster, tmp_path):
    async def work():
        async with offerd.JobsClient(jobs_cluster.address) as client:
            script = f"import os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.05)"
            job = await client.submit(offerd.BatchJob(command=[sys.executable, "-c", script]))
            waiting = asyncio.create_task(client.wait(job.id))
            await asyncio.to_thread(jobs_cluster.master.restart)
            (tmp_path / "go").touch()
            assert (await waiting).state is offerd.JobState.SUCCEEDED

    asyncio.run(work())


def test_a_dead_master_gives_way_to_the_next_in_the_config_file(run, jobs_cluster, tmp_path, monkeypatch):
    with socket.socket() as dead:  # Bound, and not listening.
        dead.bind(("127.0.0.1", 0))
        masters = [f"127.0.0.1:{dead.getsockname()[1]}", jobs_cluster.address]
        (config := tmp_path / "config.toml").write_text(f"masters = {json.dumps(masters)}")
        monkeypatch.setenv("OFFERD_CONFIG", str(config))
        assert run("schedules --json --master", masters[0]).out == "[]\n"
