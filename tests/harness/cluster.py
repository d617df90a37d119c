"""Starts and stops the daemons of the system under test."""

import contextlib
import getpass
import json
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from offerd.local.cluster import as_arguments
from offerd.runtime.supervisor.stopping import end_all_tasks

from . import wire
from .fork_server import ForkedProcess, can_fork
from .operator_client import Operator
from .scheduler import Scheduler
from .waiting import eventually

HERE = Path(__file__).resolve().parent
OFFERD = [sys.executable, "-m", "offerd"]
MESOS = [sys.executable, str(HERE.parents[1] / "benchmarks" / "apache_mesos.py")]
FIRST_PORT, LAST_PORT = map(int, os.environ.get("CONFORMANCE_PORTS", "18000-19999").split("-"))
BLOCK = 16  # How many ports each cluster has.
START_TIMEOUT = 120  # The real Mesos installs itself on first use.

USER = getpass.getuser()
RESOURCES = "cpus:4;mem:4096;disk:4096;ports:[31000-31099]"
# Master flags with which a silent agent, or a silent master, is noticed within seconds.
FAST_PINGS = {"agent_ping_timeout": "1secs", "max_agent_ping_timeouts": 3}


def claim_ports():
    """Find a free block of ports. Listening on its first port keeps other clusters out of it."""
    starts = range(FIRST_PORT, LAST_PORT + 2 - BLOCK, BLOCK)
    for start in random.sample(starts, len(starts)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            claim = stack.enter_context(socket.create_server((wire.HOST, start)))
            for port in range(start + 1, start + BLOCK):
                socket.create_server((wire.HOST, port)).close()
            stack.pop_all()
            return claim, iter(range(start + 1, start + BLOCK))
    raise RuntimeError(f"no {BLOCK} free ports in {FIRST_PORT}-{LAST_PORT}")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def processes_under(directory):
    """The processes that work below this directory, or were given a path below it."""
    found = psutil.process_iter(["cmdline", "cwd"])
    return [process for process in found if f"{directory}/" in str(process.info) and process.pid != os.getpid()]


class DaemonProcess:
    """A program in a process group of its own, with its output in a log. The benchmarks start theirs with it too."""

    def __init__(self, command, log, flags=None):
        self.command, self.log, self.flags, self.process = command, log, flags or {}, None

    def command_line(self):
        return [*self.command, *as_arguments(self.flags)]

    def spawn(self):
        # Mesos reads MESOS_* variables as flags.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("MESOS_")}
        with self.log.open("ab") as log:
            self.process = self._start_process(self.command_line(), environment, log)

    def _start_process(self, line, environment, log):
        return subprocess.Popen(
            line, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )

    def signal(self, number):
        if self.process and self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        if self.process:
            self.process.wait()

    def terminate(self):
        self.process.terminate()
        self.process.wait()

    def pause(self):
        """Fall silent with all connections open, as in a network partition."""
        self.signal(signal.SIGSTOP)

    def resume(self):
        self.signal(signal.SIGCONT)


class Daemon(DaemonProcess, Operator):
    """A master or an agent, and an operator client for it."""

    def __init__(self, command, mode, port, work_dir, flags, auth=None):
        flags = {"ip": wire.HOST, "port": port, "work_dir": str(work_dir), **flags}
        DaemonProcess.__init__(self, command, work_dir.with_suffix(".log"), flags)
        Operator.__init__(self, port, auth)
        self.mode, self.address = mode, f"{wire.HOST}:{port}"

    def command_line(self):
        """A master runs the jobs framework only if its flags ask for that, since each start costs time."""
        is_release = any(str(word).startswith("PYTHONPATH=") for word in self.command)  # That has no such flag.
        is_our_master = self.mode == "master" and self.command[-len(OFFERD) :] == OFFERD and not is_release
        return [*self.command, self.mode, *as_arguments({"jobs": False} | self.flags if is_our_master else self.flags)]

    def _start_process(self, line, environment, log):
        if self.command == OFFERD and can_fork():
            return ForkedProcess(line[len(OFFERD) :], environment, log)
        return super()._start_process(line, environment, log)

    def is_healthy(self):
        return self.post("GET_HEALTH") == 200

    def start(self):
        self.spawn()
        self.wait_until_serving()

    def wait_until_serving(self):
        def serving():
            assert self.process.poll() is None, f"the {self.mode} exited with {self.process.returncode}"
            with contextlib.suppress(*wire.BROKEN):
                return self.is_healthy()

        eventually(serving, START_TIMEOUT, lambda: f"the {self.mode} does not answer")

    def restart(self):
        """Crash, and start again with the same port and work directory."""
        self.kill()
        self.start()


class Agent(Daemon):
    def __init__(self, command, master, port, work_dir, flags):
        super().__init__(command, "agent", port, work_dir, flags)
        self.master, self.id, self.hostname = master, None, flags["hostname"]
        self.machine = {"hostname": self.hostname, "ip": wire.HOST}

    def start(self):
        """Start, and wait until the master has registered or reregistered the agent."""

        def registrations():
            return {
                (agent_id, str(agent.get("reregistered_time"))): agent["active"] or agent.get("deactivated")
                for agent_id, agent in self.master.agents().items()
                if agent["agent_info"]["port"] == self.port
            }

        def registered():
            return [key[0] for key, up in registrations().items() if up and key not in before]

        before = registrations()
        super().start()
        self.id = eventually(registered, explain=lambda: "the agent did not register")[0]

    def wait_until_it_knows_its_id(self):
        """An agent sends its first UpdateSlaveMessage once it has stored its ID."""
        updates = "master/messages_update_slave"
        eventually(lambda: self.master.metrics(updates)[updates] >= len(self.master.agents()))


class Cluster:
    """One test's master, agents and frameworks. The daemons run `command`, unless they are given their own."""

    def __init__(self, directory, command=OFFERD):
        self.directory, self.command = directory, command
        self._claim, self._ports = claim_ports()
        self._master, self._agents, self._streams = None, [], []
        self._pid_dir = directory / "executors"
        self._pid_dir.mkdir()
        executor = [sys.executable, "-IS", str(HERE / "executor.py"), str(self._pid_dir)]
        self.executor_command = "exec " + shlex.join(executor)

    def file(self, name, content):
        """Write text or JSON to a file, and return the URI that a flag takes."""
        (self.directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return f"file://{self.directory / name}"

    def start_master(self, auth=None, command=None, **flags):
        assert self._master is None, "the master has started already"
        flags = {"hostname": "localhost", "allocation_interval": "50ms", **flags}
        work_dir = self.directory / "master"
        self._master = Daemon(command or self.command, "master", next(self._ports), work_dir, flags, auth)
        self._master.start()
        return self._master

    def start_secure_master(self, *users, **flags):
        """A master that wants basic authentication everywhere. Its client is the first user."""
        credentials = [{"principal": principal, "secret": secret} for principal, secret in users]
        return self.start_master(
            auth=users[0],
            **{
                "credentials": self.file("credentials.json", {"credentials": credentials}),
                "authenticate_http_readonly": True,
                "authenticate_http_readwrite": True,
                "authenticate_http_frameworks": True,
                "http_framework_authenticators": "basic",
                **flags,
            },
        )

    @property
    def master(self):
        return self._master or self.start_master()

    def new_agent(self, resources=RESOURCES, command=None, **flags):
        """An agent that has not been started."""
        name = f"agent{len(self._agents) + 1}"
        flags = {
            "master": self.master.address,
            "hostname": f"{name}.localhost",
            "resources": resources,
            "registration_backoff_factor": "10ms",
            **flags,
        }
        self._agents.append(
            Agent(command or self.command, self.master, next(self._ports), self.directory / name, flags)
        )
        return self._agents[-1]

    def add_agent(self, resources=RESOURCES, **flags):
        agent = self.new_agent(resources, **flags)
        agent.start()
        return agent

    def who_gets_new_agent(self, frameworks, resources=RESOURCES):
        """Add one agent, and return the framework that is offered it."""
        agent = self.add_agent(resources)
        return eventually(lambda: [f for f in frameworks if f.held(agent)], explain=lambda: "no offer")[0]

    def connect(
        self,
        *roles,
        capabilities=(),
        legacy=False,
        auth=None,
        auto_acknowledge=True,
        suppressed_roles=(),
        offer_constraints=None,
        **info,
    ):
        """Send SUBSCRIBE. Other keywords are FrameworkInfo fields.

        A framework is MULTI_ROLE and RESERVATION_REFINEMENT capable unless it is `legacy`.
        """
        if legacy:
            role_fields = {"role": roles[0]} if roles else {}
        else:
            role_fields = {"roles": roles or ["*"]}
            capabilities = ["MULTI_ROLE", "RESERVATION_REFINEMENT", *capabilities]
        info = {
            "user": USER,
            "name": "conformance",
            "capabilities": [{"type": capability} for capability in capabilities],
            **role_fields,
            **({"principal": auth[0]} if auth else {}),
            **info,
        }
        subscribe = {"framework_info": info, "suppressed_roles": suppressed_roles}
        if offer_constraints:
            subscribe["offer_constraints"] = offer_constraints
        self._streams.append(Scheduler(self.master.port, subscribe, self.executor_command, auth, auto_acknowledge))
        return self._streams[-1]

    def subscribe(self, *roles, **options):
        """`connect`, and wait for SUBSCRIBED."""
        framework = self.connect(*roles, **options)
        framework.take("SUBSCRIBED")
        return framework

    def resubscribe(self, framework, **options):
        """A new connection with the same FrameworkInfo and ID."""
        capabilities = [capability["type"] for capability in framework.info["capabilities"]]
        info = framework.info | {"capabilities": capabilities}
        return self.subscribe(legacy=True, auth=framework.auth, **(info | options))

    def watch(self):
        """Subscribe to the master's operator event stream."""
        self._streams.append(wire.Stream(self.master.port, "/api/v1", {"type": "SUBSCRIBE"}, self.master.auth))
        eventually(lambda: self._streams[-1].events, explain=lambda: "the event stream is empty")
        return self._streams[-1]

    def close(self):
        for daemon in filter(None, [*self._agents, self._master]):
            daemon.kill()
        for stream in self._streams:
            stream.close()
        # Executors, supervisors and tasks outlive their agent. Told to stop, a supervisor also removes its cgroups.
        for supervisor in self.directory.glob("*/supervisor"):
            with contextlib.suppress(OSError):
                end_all_tasks(supervisor.parent)
        for process in processes_under(self.directory):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(self._pid_dir, ignore_errors=True)  # Any executor that is just starting exits.
        self._claim.close()
