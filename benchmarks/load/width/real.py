"""Logins, uploads, networks, images and logs, on a real agent. images.py has the pulling of a large image."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Iterable

from yarl import URL

import offerd
from images import save_image
from load.width.rig import COMMAND, HTTP, LASTING, LIBRARY, Rig
from load.workloads.core import expect
from offerd.client.connection.agents import AgentHttp
from offerd.client.jobs.task import sandbox_path
from offerd.client.racing import map_concurrently

SMALL = {"cpus": 0.1, "mem": 32}
SMALL_OPTIONS = "--cpus 0.1 --mem 32"


async def _run(rig: Rig, command: list[str], **settings: object) -> offerd.JobRecord:
    await rig.succeed(job := await rig.client.submit(offerd.BatchJob(command=command, **SMALL, **settings)))
    return job


async def _read_sandbox(rig: Rig, job: offerd.JobRecord, endpoint: str, path: str) -> int:
    """Returns the size of the answer."""
    attempt = await anext(rig.client.attempts(job))
    sandbox = sandbox_path(attempt.framework_id, attempt.task_id, None)
    url = URL(attempt.agent_url).with_path(endpoint).with_query(path=f"{sandbox}/{path}")
    async with AgentHttp(rig.client.login) as http, http.open(url, None, {}) as response:
        return sum([len(it) async for it in response.chunks()])


async def logins(rig: Rig) -> None:
    await rig.start_with_real_agent()
    count, some, login = rig.scaled(300), rig.scaled(30), rig.client.login
    agent = URL((await rig.client.agent((await rig.client.agents())[0].id)).url)
    with rig.step("add users", LIBRARY, count):
        users = (offerd.User(f"user{it}", roles=(f"team{rig.random.randrange(20)}",)) for it in range(count))
        added = await map_concurrently(rig.client.add_user, users)
    with rig.step("list them", HTTP, count):
        answer = await rig.request("/offerd/users")
    expect("users", sum(it["kind"] == "user" for it in json.loads(answer)["users"]), count)
    with rig.step("list them", COMMAND, count):
        await rig.command("user list")
    with rig.step("add one more", COMMAND, count):
        await rig.command("user add ann --out ann")
    with rig.step("ask who she is", COMMAND, count):
        await rig.command("whoami", OFFERD_CONFIG="ann/config.toml")
    async with contextlib.AsyncExitStack() as stack:
        operators = []
        for it in added[:some]:
            config = dataclasses.replace(login.config, principal=it.user.name, secret=it.secret)
            operator = offerd.Operator(str(rig.url), dataclasses.replace(login, config=config))
            operators.append(await stack.enter_async_context(operator))
        for what in "first", "later":
            with rig.step(f"each user's {what} request", LIBRARY, some):
                for operator in operators:
                    await operator.frameworks()
    async with AgentHttp(login) as http:
        with rig.step("the first request to an agent", HTTP, count):
            await http.fetch(agent / "containers", None, {})
        with rig.step("later requests to an agent", HTTP, count):
            for _ in range(count):
                await http.fetch(agent / "containers", None, {})
    with rig.step("revoke users", LIBRARY, count):
        await map_concurrently(rig.client.revoke_user, (it.user.name for it in added))


async def uploads(rig: Rig) -> None:
    await rig.start_with_real_agent()
    count, folder = rig.scaled(500), rig.folder / "project"
    for number in range(count):
        (file := folder / f"package{number // 200}/part{rig.random.randrange(10)}/{number}.py").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(rig.random.randbytes(int(rig.random.expovariate(1 / 20_000))))
    (folder / ".gitignore").write_text("__pycache__/\n*.py[cod]\n/build/\n.venv\n*.egg-info/\n**/logs/*.txt\n")
    for what in "run a task on files of 20 KB", "again, unchanged":
        with rig.step(what, LIBRARY, count):
            job = await _run(rig, ["true"], upload=str(folder))
    with rig.step("again, with 8 tasks", LIBRARY, count):
        await _run(rig, ["true"], upload=str(folder), count=8)
    (folder / "new.py").touch()
    with rig.step("again, with one file changed", COMMAND, count):
        await rig.command(f"run {SMALL_OPTIONS} --upload {folder} -- test -f new.py")
    with rig.step("copy them back", COMMAND, count):
        await rig.command(f"cp {job.id}:. copy")
    expect("files", len(list((rig.folder / "copy").rglob("*.py"))), count)
    with rig.step("copy them back", HTTP, count):
        await _read_sandbox(rig, job, "/offerd/archive", "_upload")


async def _containers(rig: Rig, kinds: Iterable[tuple[str, dict[str, object], str]]) -> None:
    """Each kind has its words, its settings and its options."""
    count = rig.scaled(4)
    for words, settings, options in kinds:
        await _run(rig, ["/bin/true"], **settings)
        with rig.step(f"run one task {words}", COMMAND, 1):
            await rig.command(f"run {SMALL_OPTIONS} {options} -- /bin/true")
        with rig.step(f"run tasks {words}", LIBRARY, count):
            await _run(rig, ["/bin/true"], count=count, **settings)
        with rig.step(f"and one more {words}", LIBRARY, count):  # The others are still leaving its network.
            await _run(rig, ["/bin/true"], **settings)


async def networks(rig: Rig) -> None:
    await rig.start_with_real_agent()
    kinds = [(f"on the network {it}", {"network": it}, f"--network {it}") for it in ("host", "none", "bridge")]
    await _containers(rig, [*kinds, ("with a published port", {"publish": [80]}, "--publish 80")])


async def images(rig: Rig) -> None:
    (store := rig.folder / "images").mkdir()
    save_image(store / "small.tar", 0)
    await rig.start_with_real_agent(docker_registry=str(store))
    await _containers(rig, [("in an image", {"image": "small"}, "--image small")])


async def logs(rig: Rig) -> None:
    await rig.start_with_real_agent()
    client, megabytes, count = rig.client, rig.scaled(10), rig.scaled(50)
    script = f"yes {rig.random.randbytes(40).hex()} | head -c {megabytes}000000"
    job = await _run(rig, ["sh", "-c", script])
    with rig.step("read a log, by MB", LIBRARY, megabytes):
        expect("bytes", sum([len(it.data) async for it in client.logs(job)]), megabytes * 10**6)
    with rig.step("read a log, by MB", HTTP, megabytes):
        expect("bytes", await _read_sandbox(rig, job, "/files/download", "stdout"), megabytes * 10**6)
    for what, line in {
        "read a log, by MB": f"logs {job.id}",
        "read it with prefixes": f"logs --prefix {job.id}",
        "follow it under `run`": f"run {SMALL_OPTIONS} -- sh -c '{script}'",
    }.items():
        with rig.step(what, COMMAND, megabytes):
            expect("enough output", len(await rig.command(line)) >= megabytes * 10**6, True)
    with rig.step("run short tasks, and follow them", LIBRARY, count):
        job = await client.submit(offerd.BatchJob(command=["echo", "done"], count=count, **SMALL))
        expect("output", [it.data async for it in client.logs(job, follow=True)], [b"done\n"] * count)
    with rig.step("read their logs", COMMAND, count):
        expect("output", await rig.command(f"logs {job.id}"), b"done\n" * count)
    command = ["sh", "-c", f"echo up; exec {' '.join(LASTING)}"]
    job = await client.submit(offerd.BatchJob(command=command, count=(count := rig.scaled(20)), **SMALL))
    async with contextlib.aclosing(client.logs(job, follow=True)) as output:
        with rig.step("start lasting tasks, and follow them", LIBRARY, count):
            for _ in range(count):
                await anext(output)
        with rig.step("follow them in silence for 2 s", LIBRARY, count):
            await asyncio.sleep(2)
