"""Jobs of command tasks, which the reference build of Mesos cannot run. All share one cluster."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

import offerd
from offerd import Check, Command, Constraint, HealthCheck, Request, Scheduler
from offerd.client.jobs import requested_job
from offerd.client.scheduler import queues
from offerd.testing import Cluster

from .support import first, in_loop, running

TRUE, SLEEP = Command(["true"]), Command(["sleep", "600"])
SMALL = {"cpus": 0.1, "mem": 32}


@pytest.fixture(scope="module")
def master():
    with Cluster(agents=2, resources="cpus:2;mem:1024;disk:1024;licences:1") as cluster:
        yield cluster.address


def shell(line, **more):
    return Command(["sh", "-c", line], **more)


@in_loop
async def test_more_jobs_than_the_master_takes_requests(master):
    async with Scheduler(master) as scheduler:
        hopeless = [scheduler.submit(Request(cpus=100), TRUE) for _ in range(1500)]
        jobs = [scheduler.submit(Request(**SMALL, count=2), shell(f"exit {code}")) for code in range(5)]
        assert [[task.exit_code for task in await job.wait()] for job in jobs] == [[code] * 2 for code in range(5)]
        for job in hopeless:
            scheduler.kill(job)
        assert not scheduler.jobs


@in_loop
async def test_a_service_keeps_only_its_last_unread_updates(master, monkeypatch):
    monkeypatch.setattr(requested_job, "MIN_UNREAD", 2)
    monkeypatch.setattr(requested_job, "UNREAD_PER_TASK", 1)
    async with Scheduler(master) as scheduler:
        job = scheduler.submit(Request(**SMALL), TRUE, keep_alive=True)
        await first(scheduler.events(), lambda _: job.launched == 2)
        scheduler.kill(job)
        await job.wait()
        assert [task.ended async for task in job.updates()][1:] == [True]


@in_loop
async def test_jobs_that_cannot_start_do_not_hold_up_those_behind(master, monkeypatch):
    monkeypatch.setattr(queues, "MAX_REQUESTS", 2)
    monkeypatch.setattr("offerd.client.scheduler.scheduler.RECONCILE_SECONDS", 0.1)
    async with Scheduler(master) as scheduler:
        for cpus in (100, 101, 102):
            scheduler.submit(Request(cpus=cpus), TRUE)
        for job in [scheduler.submit(Request(mem=32 + more), TRUE) for more in range(4)]:
            assert (await job.wait())[0].succeeded


@in_loop
async def test_a_function_that_raises_ends_its_own_job_only(master):
    async with Scheduler(master) as scheduler:
        bad, good = (scheduler.submit(Request(**SMALL), recipe) for recipe in (lambda slot: 1 / 0, TRUE))
        with pytest.raises(ZeroDivisionError):
            await bad.wait()
        assert (await good.wait())[0].succeeded


@in_loop
async def test_checks_report_and_an_unhealthy_task_is_replaced_on_a_host_of_its_own(master, tmp_path):
    probe = ["sh", "-c", f"! rm {tmp_path}/sick.$OFFERD_TASK_INDEX"]
    command = shell(
        "sleep 600",
        health_check=HealthCheck(command=probe, interval=0.2, failures=1, start_period=0),
        check=Check(command=["sh", "-c", "exit 7"]),
    )
    async with Scheduler(master) as scheduler:
        job = scheduler.submit(Request(**SMALL, count=2, one_per="hostname"), command, keep_alive=True)
        await first(job.updates(), lambda _: [(task.healthy, task.check) for task in job.tasks] == [(True, 7)] * 2)
        (tmp_path / "sick.1").touch()
        ended = await first(job.updates(), lambda task: task.ended)
        assert (ended.index, ended.healthy, ended.is_retried) == (1, False, True)
        replacement = await first(job.updates(), lambda task: task.healthy and task.index == 1)
        assert (replacement.id != ended.id, replacement.agent) == (True, ended.agent)
        assert replacement.raw.healthy


@in_loop
async def test_a_task_that_keeps_ending_backs_off_and_is_not_started_after_a_kill(master, monkeypatch):
    monkeypatch.setattr("offerd.model.tasks.FIRST_BACKOFF_SECONDS", 600)
    async with Scheduler(master) as scheduler:
        job = scheduler.submit(Request(**SMALL), TRUE, keep_alive=True)
        await first(job.updates(), lambda task: task.ended)
        assert (job.waiting, job.done) == (0, False)
        scheduler.kill(job)
        assert (len(await job.wait()), job.launched) == (1, 1)


@in_loop
async def test_a_killed_task_is_not_retried_and_one_over_its_time_is(master):
    async with Scheduler(master) as scheduler:
        killed = scheduler.submit(Request(**SMALL), SLEEP, retries=1)
        late = scheduler.submit(Request(**SMALL), shell("sleep 600", time_limit=0.05, grace_period=0), retries=1)
        scheduler.kill(*await running(killed))
        assert [(task.state, killed.launched) for task in await killed.wait()] == [("TASK_KILLED", 1)]
        assert [(it.reason, late.launched) for it in await late.wait()] == [("REASON_MAX_COMPLETION_TIME_REACHED", 2)]


@in_loop
async def test_files_variables_and_other_resources(master, tmp_path):
    (tmp_path / "hello").write_text('#!/bin/sh\necho "$1" "$GREETING" "$OFFERD_PORT"')
    command = Command(["./hello", "a b"], {"GREETING": "$é"}, uris=[f"file://{tmp_path}/hello"])
    async with Scheduler(master) as scheduler:
        request = Request(**SMALL, ports=1, resources={"licences": 1}, count=2, gang=True)
        tasks = await scheduler.submit(request, command).wait()
        assert tasks[0].agent != tasks[1].agent
        assert (await scheduler.read(tasks[0])).decode() == f"a b $é {tasks[0].ports[0]}\n"


@in_loop
async def test_an_executor_that_just_exits_gives_its_task_no_exit_code(master):
    async with Scheduler(master) as scheduler:
        [task] = await scheduler.submit(Request(**SMALL), Command(["true"], executor=True)).wait()
        assert (task.state, task.exit_code) == ("TASK_FAILED", None)


@in_loop
async def test_a_group_falls_together(master):
    async with Scheduler(master) as scheduler:
        async for offer in scheduler.offers():
            tasks = [(offer.take(**SMALL), command) for command in (shell("echo bye; exit 3"), SLEEP)]
            job = offer.launch_group(tasks, executor=offer.take(**SMALL, disk=32))
            break
        failed, other = await job.wait()
        assert (failed.exit_code, other.state, await scheduler.read(failed)) == (3, "TASK_KILLED", b"bye\n")


@in_loop
async def test_an_offer_is_answered_at_the_first_await_after_a_launch(master):
    async with Scheduler(master) as scheduler:
        async for offer in scheduler.offers():
            used, spare = offer.take(**SMALL), offer.take(**SMALL)
            job = used.launch(TRUE)
            with pytest.raises(offerd.ConflictError, match="Take another"):
                used.launch(TRUE)
            assert (await job.wait())[0].succeeded
            assert offer.take(**SMALL) is None
            with pytest.raises(offerd.ConflictError, match="has been answered"):
                spare.launch(TRUE)
            break
        async for offer in scheduler.offers():
            if portion := offer.take(**SMALL):
                scheduler.kill(job := portion.launch(SLEEP))
                break
        assert (await job.wait())[0].state == "TASK_KILLED"


@in_loop
async def test_a_scheduler_that_is_replaced_fails_and_leaves_the_tasks_alone(master):
    async with Scheduler(master) as earlier:
        [task] = await running(earlier.submit(Request(**SMALL), SLEEP, name="kept"))
        async with Scheduler(master, framework_id=earlier.framework_id, keep_tasks=False) as later:
            with pytest.raises(offerd.FrameworkError, match="failed over"):
                await first(earlier.events(), lambda _: False)
            await earlier.__aexit__()
            job = later.jobs["kept"]
            later.kill(job)
            assert [(it.id, it.state) for it in await job.wait()] == [(task.id, "TASK_KILLED")]


@in_loop
async def test_mistakes_with_a_scheduler_name_their_remedy(master, tmp_path):
    with pytest.raises(offerd.ConflictError, match="async with"):
        Scheduler(master).submit(Request(), TRUE)
    (tmp_path / "id").write_text("an-id\n", "utf-16")
    with pytest.raises(offerd.InvalidError, match="UTF-8"):
        await Scheduler(master, id_file=tmp_path / "id").__aenter__()
    async with Scheduler(master) as scheduler:
        scheduler.submit(Request(cpus=100), TRUE, name="taken")
        for words, request, options in [
            ("choose another name", Request(), {"name": "taken"}),
            ("letters, digits", Request(), {"name": "a.b"}),
            ("no role 'web'", Request(role="web"), {}),
            ("how many more times", Request(), {"retries": None}),
            ("one by one", Request(gang=True), {"keep_alive": True}),
        ]:
            with pytest.raises(offerd.OfferdError, match=words):
                scheduler.submit(request, TRUE, **options)
        with pytest.raises(offerd.InvalidError, match="ports=1"):
            await scheduler.submit(Request(), shell("true", health_check=HealthCheck(tcp=True))).wait()
        async for offer in scheduler.offers():
            with pytest.raises(offerd.InvalidError, match="Give the Scheduler a role"):
                offer.take(mem=1).reserve()
            with pytest.raises(offerd.InvalidError, match="one reservation"):
                offer.take(disk=1).create_volume("v", "data")
            break


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("not a size", lambda: Request(mem="lots")),
        ("is a number", lambda: Request(cpus="1")),
        ("how many", lambda: Request(ports="8080")),
        ("seconds", lambda: Command(["true"], time_limit="soon")),
        ("reserved-only", lambda: Request(prefer="mine")),
        ("Constraint", lambda: Request(constraints=["rack=r1"])),
        ("Constraint", lambda: Request(constraints=Constraint("rack", "r1"))),
        ("as text", lambda: Constraint("level", 2)),
        ("as text", lambda: Constraint("", "r1")),
        ("one attribute", lambda: Request(one_per=True)),
        ("one attribute", lambda: Request(same=["rack"])),
        ("True or False", lambda: Request(gang="yes")),
        ("str()", lambda: Command(["sleep", 1])),
        ("str()", lambda: Command(["true"], {"N": 1})),
        ("one of", lambda: HealthCheck(http="/", tcp=True)),
        ("GPU_RESOURCES", lambda: Scheduler("m", capabilities=["GPU"])),
        ("An agent starts", lambda: offerd.Executor(asyncio.sleep)),
    ],
)
def test_bad_arguments_name_their_remedy(words, make):
    with pytest.raises(offerd.InvalidError, match=re.escape(words)):
        make()


def test_every_public_name_is_there_and_typed():
    typed = re.findall(r" as (\w+)", Path(offerd.client.__file__).with_suffix(".pyi").read_text())
    assert sorted(typed) == offerd.__all__ == [name for name in dir(offerd) if name in typed and getattr(offerd, name)]


def test_importing_the_package_loads_nothing_else():
    program = "import sys, offerd; print(*(name for name in sys.modules if name.startswith(('offerd', 'google.'))))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "offerd\n"


@in_loop
async def test_brief_tasks_run_in_series_once_each_and_show_every_state(master, tmp_path, monkeypatch):
    monkeypatch.setattr("offerd.client.scheduler.pace.SERIES_SECONDS", 60)
    monkeypatch.setattr("offerd.client.jobs.requested_job.MAX_PLACEMENTS", 1)  # A missed turn does not count.
    log, count, slow = tmp_path / "log", 60, 9
    script = f"echo $OFFERD_TASK_INDEX >> {log}; echo hi; [ $OFFERD_TASK_INDEX != {slow} ] || sleep 1"
    async with Scheduler(master) as scheduler:
        job, states, most_live = scheduler.submit(Request(cpus=2, mem=32, count=count), shell(script)), {}, 0
        async for task in job.updates():
            states.setdefault(task.index, []).append(task.state)
            most_live = max(most_live, len(job.live))
    assert {tuple(task.raw.log_bytes) for task in job.tasks if task.raw.has_skipped_states} == {(3, 0)}
    assert most_live > 2, "the cluster has two such slots"
    assert states == {index: ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"] for index in range(count)}
    assert sorted(map(int, log.read_text().split())) == list(range(count))
