"""A secured cluster, and its users' commands."""

import contextlib
import json
import subprocess

from harness.cluster import OFFERD
from harness.waiting import eventually
from offerd.runtime.supervisor.stopping import end_all_tasks

from .conftest import MASTER_IP, Daemon, agents_of, operator_of, trusting

FIRST, SECOND = "127.0.0.5", "127.0.0.6"


class Site(contextlib.ExitStack):
    """A master and two agents, as the guide sets them up."""

    def __init__(self, folder, command=OFFERD):
        super().__init__()
        self.folder, self.keys = folder, folder / "keys"
        self.command = command
        hosts = "--masters", MASTER_IP, "--agents", f"{FIRST},{SECOND}"
        subprocess.run([*command, "init-security", self.keys, *hosts], check=True)
        self.tls, self.admin = trusting(self.keys), operator_of(self.keys)

    def start(self):
        self.start_master()
        config = self.keys / "client" / "config.toml"
        config.write_text(config.read_text().replace(f"{MASTER_IP}:5050", self.master.address))
        self.first, self.second = (self.agent(ip, self.keys / "agents" / ip) for ip in (FIRST, SECOND))
        self.expect_agents(2)

    def start_master(self, *flags):
        own = f"--security_dir={self.keys}/masters/{MASTER_IP}"
        self.master = Daemon(self.folder, "master", f"--ip={MASTER_IP}", own, *flags, command=self.command)
        self.callback(self.master.stop)

    def agent(self, ip, security_dir, *flags, name=None):
        (folder := self.folder / (name or ip)).mkdir(exist_ok=True)
        usual = [f"--master={self.master.address}", "--registration_backoff_factor=10ms", "--no-switch_user"]
        own = [f"--ip={ip}", f"--security_dir={security_dir}", "--no-hostname_lookup"]
        agent = Daemon(folder, "agent", *usual, *own, *flags, command=self.command)
        self.callback(end_all_tasks, agent.work_dir)  # Tasks and their supervisor outlive an agent.
        self.callback(agent.stop)
        return agent

    def expect_agents(self, count):
        eventually(lambda: sum(it["active"] for it in agents_of(self.master, self.tls, self.admin)) == count, 60)

    def spawn(self, *arguments, user="keys/client", **options):
        config = str(self.folder / user / "config.toml")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
        process = self.enter_context(
            subprocess.Popen([*OFFERD, *map(str, arguments)], env={"OFFERD_CONFIG": config}, text=True, **pipes)
        )
        self.callback(process.kill)
        return process

    def run(self, *arguments, fails=False, **options):
        process = self.spawn(*arguments, **options)
        out, errors = process.communicate(timeout=60)
        assert bool(process.returncode) == fails, errors
        return errors if fails else out

    def add_user(self, name, *options):
        added = json.loads(self.run("user", "add", name, "--json", "--out", self.folder / name, *options))
        return f"{name}:{added['secret']}"

    def login(self, auth, agent):
        return json.loads(self.master.fetch(f"/offerd/token?agent={agent.address}", self.tls, auth=auth)[1])

    def status(self, agent, token):
        return agent.fetch("/state", self.tls, Authorization=f"Bearer {token}")[0]
