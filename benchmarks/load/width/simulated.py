"""Jobs, services and usage, on simulated agents. jobs.py has the rates of large arrays, and a restart."""

import asyncio
import getpass
import json

import offerd
from load.width.rig import COMMAND, HTTP, LASTING, LIBRARY, Rig
from load.workloads.core import expect
from offerd.client.racing import map_concurrently

AT_ONCE = {"min_healthy": 0, "stop_delay": 0}


def _size(rig: Rig) -> dict[str, float]:
    return {"cpus": rig.random.randrange(1, 20) / 10, "mem": rig.random.randrange(64, 2048)}


def _write_file(rig: Rig, kind: str, tables: dict[str, dict[str, object]]) -> str:
    with (rig.folder / "file.toml").open("w") as file:
        for name, table in tables.items():
            print(f"[{kind}.{name}]", *(f"{key} = {json.dumps(it)}" for key, it in table.items()), sep="\n", file=file)
    return file.name


async def jobs(rig: Rig) -> None:
    await rig.start_with_simulated_agents(20)
    client, count, some = rig.client, rig.scaled(300), rig.scaled(50)
    with rig.step("run jobs, each of another size", LIBRARY, count):
        sized = (offerd.BatchJob(command=["true"], **_size(rig)) for _ in range(count))
        await map_concurrently(rig.succeed, await map_concurrently(client.submit, sized))
    with rig.step("run a chain of jobs", LIBRARY, some):
        job = await client.submit(offerd.BatchJob(command=["true"]))
        for _ in range(some):
            job = await client.submit(offerd.BatchJob(command=["true"], after=[job.id]))
        await rig.succeed(job)
    with rig.step("run an array", COMMAND, tasks := rig.scaled(1000)):
        array = await client.job((await rig.command(f"submit --wait --count {tasks} -- true")).split()[0].decode())
    with rig.step("list its attempts", LIBRARY, tasks):
        expect("attempts", len([it async for it in client.attempts(array)]), tasks)
    with rig.step("show it", COMMAND, tasks):
        await rig.command(f"jobs {array.id}")
    with rig.step("queue jobs that fit nowhere", HTTP, count):
        call = {"account": getpass.getuser()}
        calls = (call | {"settings": {"command": ["true"], "gpus": 1, **_size(rig)}} for _ in range(count))
        answers = await map_concurrently(lambda it: rig.request("/offerd/jobs/submit", it), calls)
    queued = [json.loads(it)["id"] for it in answers]
    with rig.step("list all jobs", LIBRARY, total := 2 * count + some + 3):
        expect("jobs", len(await client.jobs()), total)
    with rig.step("list all jobs", HTTP, total):
        await rig.request("/offerd/jobs?limit=10000")
    with rig.step("list the latest jobs", COMMAND, total):
        await rig.command("jobs")
    with rig.step("cancel jobs", COMMAND, count):
        await rig.command(f"cancel --yes {' '.join(queued)}")
    with rig.step("wait for jobs that have ended", COMMAND, count):
        await rig.command(f"wait {' '.join(map(str, range(1, count + 1)))}")


async def schedules(rig: Rig) -> None:
    await rig.start_with_simulated_agents(20)
    count, draw = rig.scaled(50), rig.random.randrange
    tables = {f"first{it}": {"command": ["true"], "schedule": f"{draw(60)} {draw(24)} 29 2 *"} for it in range(count)}
    tables |= {f"second{it}": {"command": ["true"], "after": [f"first{it}"]} for it in range(count)}
    with rig.step("apply a file of schedules", COMMAND, len(tables)):
        await rig.command(f"apply {_write_file(rig, 'job', tables)}")
    with rig.step("trigger each, and its follower", LIBRARY, len(tables)):
        await map_concurrently(
            rig.succeed, await map_concurrently(rig.client.trigger, [f"first{it}" for it in range(count)])
        )
        await map_concurrently(rig.client.wait, [f"second{it}" for it in range(count)])
    with rig.step("list them", HTTP, len(tables)):
        answer = await rig.request("/offerd/jobs/schedules")
    expect("schedules", len(json.loads(answer)), len(tables))
    with rig.step("list them", COMMAND, len(tables)):
        await rig.command("schedules")
    with rig.step("remove them", COMMAND, len(tables)):
        await rig.command(f"remove --yes {' '.join(tables)}")


async def services(rig: Rig) -> None:
    await rig.start_with_simulated_agents(rig.scaled(50))
    client, count = rig.client, rig.scaled(300)
    for what, version in ("start one service", "1"), ("update it", "2"):
        settings = {"command": LASTING, "env": {"VERSION": version}, "count": count, "ports": 1, **AT_ONCE}
        with rig.step(what, LIBRARY, count):
            await client.apply(offerd.Manifest({"large": offerd.ServiceDefinition(**settings)}))
            await client.wait_for_service("large")
    with rig.step("read its endpoints", LIBRARY, count):
        expect("endpoints", len(await client.endpoints("large")), count)
    with rig.step("read its endpoints", HTTP, count):
        answer = await rig.request("/offerd/jobs/prometheus")
    expect("targets", len(json.loads(answer)), count)
    with rig.step("show it", COMMAND, count):
        await rig.command("services large")
    with rig.step("remove it", COMMAND, count):
        await rig.command("remove --yes large")
    settings = {"command": LASTING, "count": 3, "ports": 1, **AT_ONCE}
    tables = {f"service{it}": settings | _size(rig) for it in range(rig.scaled(50))}
    for what, version in ("start services of 3", "1"), ("update them", "2"):
        file = _write_file(rig, "service", {name: it | {"command": [*LASTING, version]} for name, it in tables.items()})
        with rig.step(what, COMMAND, len(tables)):
            await rig.command(f"apply --wait {file}")
    with rig.step("list them", COMMAND, len(tables)):
        await rig.command("services")
    with rig.step("list them for Traefik", HTTP, len(tables)):
        answer = await rig.request("/offerd/jobs/traefik")
    expect("routers", len(json.loads(answer)["http"]["routers"]), len(tables))
    with rig.step("remove them", COMMAND, len(tables)):
        await rig.command(f"remove --yes {' '.join(tables)}")


async def usage(rig: Rig) -> None:
    await rig.start_with_simulated_agents(rig.scaled(10))
    count = rig.scaled(50)
    with rig.step("start a lasting job in each role", LIBRARY, count):
        roles = (f"team{it % 7}/group{it}" for it in range(count))
        await map_concurrently(
            rig.client.submit, (offerd.BatchJob(command=LASTING, role=it, **_size(rig)) for it in roles)
        )
        while (await rig.client.tasks(state="running", limit=1)).total < count:
            await asyncio.sleep(0.05)
    await asyncio.sleep(3)  # For some periods to fill.
    with rig.step("read usage by role", LIBRARY, count):
        expect("rows", sum(it.role != "*" for it in await rig.client.usage()), count)
    with rig.step("read usage by role", HTTP, count):
        await rig.request("/offerd/usage?by=role,user,framework,day")
    with rig.step("read usage by role", COMMAND, count):
        await rig.command("usage")
