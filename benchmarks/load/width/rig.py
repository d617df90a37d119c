"""A cluster with its users' three ways in, and the meter on it."""

import asyncio
import contextlib
import gc
import os
import random
import re
import resource
import shlex
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
from yarl import URL

import offerd
from harness.cluster import OFFERD, DaemonProcess, claim_ports, processes_under
from load.agents import Agent, AgentPool, Task
from offerd.client.connection.http import JSON
from offerd.runtime.supervisor.stopping import end_all_tasks

LIBRARY, COMMAND, HTTP = "library", "command", "HTTP"
LASTING = ["sleep", "3600"]  # On a simulated agent, any other command ends at once.


class Cost(NamedTuple):
    """Of one step. `callers` are the benchmark, with its simulated agents, and the commands that it runs."""

    size: int
    wall: float
    cpu: dict[str, float]  # By process, with the children that it has waited for.
    megabytes: dict[str, float]  # By process, how far its peak was above its memory at the start.

    @property
    def all_cpu(self) -> float:
        return sum(self.cpu.values())


class KillableAgent(Agent):
    def KillTaskMessage(self, kill) -> None:
        if (task := self.tasks.get(kill.task_id.value)) and task.claims:
            self.finish(task)


def _end_unless_lasting(agent: Agent, task: Task) -> None:
    if task.launch.task.command.value != LASTING[0]:
        agent.finish(task)


class Rig:
    client: offerd.JobsClient
    url: URL

    def __init__(self, folder: Path, scale: float, seed: int) -> None:
        self.folder, self._scale, self.random = folder, scale, random.Random(seed)
        self.costs: dict[tuple[str, str], Cost] = {}
        self._pool, self._exit = AgentPool(seed, []), contextlib.AsyncExitStack()
        self._processes: dict[str, list[psutil.Process]] = {}

    async def __aenter__(self) -> "Rig":
        claim, self._ports = claim_ports()
        self._exit.enter_context(claim)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit.aclose()
        if self._pool.faults:
            raise RuntimeError(self._pool.faults[0])

    def scaled(self, usual: int) -> int:
        return max(round(usual * self._scale), 1)

    async def start_with_simulated_agents(self, count: int) -> None:
        await self._start_master("http", next(self._ports))
        self._pool.kind, self._pool.on_running = KillableAgent, _end_unless_lasting
        self._exit.callback(self._pool.close)
        await self._pool.create(count)
        await self._pool.connect(self.url.port)
        for agent, registration in self._pool.registrations():
            agent.link.out.write(registration)
        await self._warm_up()

    async def start_with_real_agent(self, **flags: object) -> None:
        """This cluster has TLS and logins, as one on several machines would."""
        port, keys = next(self._ports), self.folder / "keys"
        await self.command(f"init-security {keys} --masters 127.0.0.1 --agents 127.0.0.1 --port {port}")
        os.environ["OFFERD_CONFIG"] = str(keys / "client/config.toml")
        self._exit.callback(os.environ.pop, "OFFERD_CONFIG")
        await self._start_master("https", port, security_dir=str(keys / "masters/127.0.0.1"))
        self._exit.callback(end_all_tasks, self.folder / "agent")
        flags |= {"master": self.url.authority, "security_dir": str(keys / "agents/127.0.0.1")}
        self._spawn("agent", next(self._ports), resources="cpus:1000;mem:1000000;ports:[31000-32000]", **flags)
        await self._warm_up()
        self._processes["supervisor"] = [it for it in processes_under(self.folder) if "supervisor" in str(it.cmdline())]

    async def command(self, line: str, **environment: str) -> bytes:
        """Run `offerd` with these arguments, and return its output."""
        with (self.folder / "output").open("w+b") as output:
            options = {"env": os.environ | environment, "cwd": self.folder, "stdout": output, "stderr": subprocess.PIPE}
            with subprocess.Popen([*OFFERD, *shlex.split(line)], **options) as process:
                try:
                    _, errors = await asyncio.to_thread(process.communicate)
                finally:
                    process.kill()
            if process.returncode:
                raise RuntimeError(f"offerd {line[:100]}: {errors.decode()[-1000:]}")
            output.seek(0)
            return output.read()

    async def request(self, path: str, body: object = None) -> bytes:
        """A GET, or a POST of JSON, on a connection that is kept."""
        return await self.client.http.fetch(self.url.join(URL(path)), body and msgspec.json.encode(body), JSON)

    async def succeed(self, *jobs: offerd.JobRecord) -> None:
        for job in jobs:
            if (ended := await self.client.wait(job.id)).succeeded != job.count:
                raise RuntimeError(f"a job did not succeed: {ended}")

    @contextlib.contextmanager
    def step(self, what: str, interface: str, size: int) -> Iterator[None]:
        for processes in self._processes.values():
            for it in processes:
                Path(f"/proc/{it.pid}/clear_refs").write_text("5")  # Resets the peak.
        gc.collect()  # Or a short step might be charged for a collection of all that the simulated agents hold.
        memory, cpu, began = self._peaks(), self._cpu_seconds(), time.perf_counter()
        yield
        wall = time.perf_counter() - began
        self.costs[what, interface] = Cost(size, wall, _less(self._cpu_seconds(), cpu), _less(self._peaks(), memory))

    async def _start_master(self, scheme: str, port: int, **flags: object) -> None:
        self.url = URL(f"{scheme}://127.0.0.1:{port}")
        os.environ["OFFERD_MASTER"] = str(self.url)
        self._spawn("master", port, **flags)
        self.client = await self._exit.enter_async_context(offerd.JobsClient(str(self.url)))
        async with asyncio.timeout(60):
            while not await self._is_serving():
                await asyncio.sleep(0.05)
        self._processes["jobs"] = self._processes["master"][0].children()

    async def _is_serving(self) -> bool:
        with contextlib.suppress(offerd.UnavailableError):
            return bool(await self.request("/offerd/jobs"))
        return False

    async def _warm_up(self) -> None:
        await self.succeed(await self.client.submit(offerd.BatchJob(command=["true"])))

    def _spawn(self, name: str, port: int, **flags: object) -> None:
        flags |= {"ip": "127.0.0.1", "hostname": "127.0.0.1", "port": port, "work_dir": str(self.folder / name)}
        daemon = DaemonProcess([*OFFERD, name], self.folder / f"{name}.log", flags)
        daemon.spawn()
        self._exit.callback(daemon.kill)
        self._processes[name] = [psutil.Process(daemon.process.pid)]

    def _cpu_seconds(self) -> dict[str, float]:
        callers = time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return {"callers": callers} | {name: sum(map(_cpu_seconds, it)) for name, it in self._processes.items()}

    def _peaks(self) -> dict[str, float]:
        return {name: sum(map(_peak_megabytes, it)) for name, it in self._processes.items()}


def _cpu_seconds(process: psutil.Process) -> float:
    own_clock = ~process.pid << 3 | 2  # As `clock_getcpuclockid` gives it. /proc counts only in hundredths.
    return time.clock_gettime(own_clock) + sum(process.cpu_times()[2:4])


def _peak_megabytes(process: psutil.Process) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def _less(after: dict[str, float], before: dict[str, float]) -> dict[str, float]:
    return {name: value - before[name] for name, value in after.items()}
