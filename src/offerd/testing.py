"""A real cluster for the tests of a framework. The fixture `offerd_cluster` gives a `Cluster` that has started."""

import contextlib
import http.client
import json
import math
import signal
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from offerd.local import MAX_AGENTS
from offerd.local.cluster import JOIN_POLL_SECONDS, LocalCluster, agent_flags, as_arguments
from offerd.model.errors import InvalidError, UnavailableError
from offerd.model.services import address_of

RESOURCES = "cpus:4;mem:4096;disk:4096"
# Declined offers return soon, and a silent agent is unreachable after ten seconds.
MASTER_FLAGS = {
    "allocation_interval": "50ms",
    "agent_ping_timeout": "1secs",
    "max_agent_ping_timeouts": 10,
}
JOIN_SECONDS = 60
PORTS_PER_AGENT = 100
TASK_PORTS = range(21000, 31000)  # Below the ports of other clusters' tasks, and of outgoing connections.


class Daemon:
    """The master or an agent. Each method returns once it has taken effect."""

    def __init__(self, cluster: "Cluster", name: str, address: str) -> None:
        self._cluster = cluster
        self.name, self.address = name, address
        self.is_up = True  # Not killed or paused through these methods, and not known to have stopped.

    @property
    def log(self) -> str:
        return (self._cluster.directory / f"{self.name}.log").read_text(errors="replace")

    def kill(self) -> None:
        """Crash the daemon. Tasks run on."""
        self.is_up = False
        self._cluster._order("kill", self.name)

    def restart(self) -> None:
        """Crash the daemon if it runs, start it with the same address and files, and wait until the agents are back."""
        self._cluster._order("restart", self.name)
        self.is_up = True
        self._cluster._await_agents()

    def pause(self) -> None:
        """Make the daemon fall silent with its connections open, as in a network partition."""
        self.is_up = False
        self._cluster._order("signal", self.name, signal.SIGSTOP)

    def resume(self) -> None:
        self._cluster._order("signal", self.name, signal.SIGCONT)
        self.is_up = True
        self._cluster._await_agents()


class Agent(Daemon):
    id = ""  # Set once the agent has joined.

    def kill(self, *, tasks: bool = False) -> None:
        """Crash the agent. With `tasks`, its tasks die too, as when the machine fails."""
        super().kill()
        if tasks:
            self._cluster._order("kill_tasks", self.name)


class Cluster:
    """A cluster that runs inside `with`. Leaving the block kills the daemons and their tasks, and removes their files.

    `resources` and `attributes` are each agent's, as in the flags of those names. Other flags are given by name, with
    text or a value that is written as JSON.
    """

    master: Daemon
    directory: Path

    def __init__(
        self,
        *,
        agents: int = 1,
        resources: str = RESOURCES,
        attributes: str = "",
        master_flags: Mapping[str, object] | None = None,
        agent_flags: Mapping[str, object] | None = None,
    ) -> None:
        if not 0 <= agents <= MAX_AGENTS:
            raise InvalidError(f"A test's cluster has 0 to {MAX_AGENTS} agents, not {agents}.")
        self._first_agents, self._resources, self._attributes = agents, resources, attributes
        self._master_flags, self._agent_flags = {**MASTER_FLAGS, **(master_flags or {})}, dict(agent_flags or {})
        self.agents: list[Agent] = []

    @property
    def address(self) -> str:
        """The master's `host:port`."""
        return self.master.address

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._claims = stack.enter_context(contextlib.ExitStack())
            numbers = range(1, self._first_agents + 1)
            flags = [self._flags(number, self._resources, self._attributes, {}) for number in numbers]
            self._local = LocalCluster(self._master_flags, flags)
            stack.callback(self._local.close)
            report = self._answer()
            self.directory, self.master = Path(report["directory"]), Daemon(self, "master", report["master"])
            self.agents = [Agent(self, f"agent{number}", report[f"agent{number}"]) for number in numbers]
            self._await_new(self.agents, earlier_updates=0)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def add_agent(self, resources: str | None = None, attributes: str | None = None, **flags: object) -> Agent:
        """Start one more agent, like the others but for what is given, and wait until it has joined."""
        number = len(self.agents) + 1
        attributes = self._attributes if attributes is None else attributes
        name, arguments = f"agent{number}", self._flags(number, resources or self._resources, attributes, flags)
        earlier_updates = self._updates() if self.master.is_up else 0
        self.agents.append(Agent(self, name, self._order("add", name, arguments)["address"]))
        self._await_new(self.agents[-1:], earlier_updates)
        return self.agents[-1]

    def _flags(self, number: int, resources: str, attributes: str, more: Mapping[str, object]) -> list[str]:
        given = {**self._agent_flags, **more}
        usual = agent_flags(number, resources, attributes, self._claim_ports())
        return [it for it in usual if it[2:].partition("=")[0] not in given] + as_arguments(given)

    def _claim_ports(self) -> range:
        """Claim task ports that no other test uses. The claim is an abstract socket, which ends with this process."""
        claim = self._claims.enter_context(socket.socket(socket.AF_UNIX))
        for first in TASK_PORTS[::PORTS_PER_AGENT]:
            with contextlib.suppress(OSError):
                claim.bind(f"\0offerd-task-ports-{first}")
                return range(first, first + PORTS_PER_AGENT)
        raise UnavailableError("This machine runs so many tests' agents that no ports are left for their tasks.")

    def _order(self, *words: object) -> dict[str, str]:
        self._local.order(*words)
        return self._answer()

    def _answer(self) -> dict[str, str]:
        while "stopped" in (report := self._local.read_report()):  # An operator's call can rightly stop an agent.
            for daemon in (self.master, *self.agents):
                daemon.is_up &= daemon.name != report["stopped"]
        if "error" in report:
            raise UnavailableError(report["error"])
        return report

    def _await_agents(self) -> None:
        self._await(self._absent_agents)

    def _await_new(self, agents: list[Agent], earlier_updates: float) -> None:
        """Wait until new agents have stored their IDs. One that crashed before that would return as another agent."""
        self._await_agents()
        self._await(lambda: agents if self._updates() < earlier_updates + len(agents) else [])

    def _await(self, find_late: Callable[[], list[Agent]]) -> None:
        deadline = time.monotonic() + JOIN_SECONDS
        while self.master.is_up and (late := find_late()):
            time.sleep(JOIN_POLL_SECONDS)
            self._order("signal", "master", 0)  # Does nothing, but reads the reports of daemons that have stopped.
            for agent in late:
                if time.monotonic() > deadline or not (agent.is_up or agent.id):
                    last_lines = "\n".join(agent.log.splitlines()[-5:])
                    raise UnavailableError(f"The local {agent.name} has not joined. Its log ends:\n{last_lines}")

    def _absent_agents(self) -> list[Agent]:
        is_allowed, body = self._get("/slaves")
        if not is_allowed:
            raise UnavailableError(f"The test's master must let its own user read /slaves: {body.decode()}")
        listed = json.loads(body)["slaves"]
        ids = {address_of(it["pid"]): it["id"] for it in listed if it["active"] or it.get("deactivated")}
        for agent in self.agents:
            agent.id = ids.get(agent.address, agent.id)
        return [agent for agent in self.agents if agent.is_up and agent.address not in ids]

    def _updates(self) -> float:
        """Count UpdateSlave messages, which an agent sends once it has stored its ID. Infinite if ACLs hide them."""
        is_allowed, body = self._get("/metrics/snapshot")
        return float(json.loads(body)["master/messages_update_slave"]) if is_allowed else math.inf

    def _get(self, path: str) -> tuple[bool, bytes]:
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=JOIN_SECONDS)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status == http.HTTPStatus.OK, response.read()
