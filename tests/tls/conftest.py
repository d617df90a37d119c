import contextlib
import http.client
import json
import os
import shutil
import ssl
import subprocess
from base64 import b64encode

import pytest

from harness.cluster import OFFERD
from harness.waiting import eventually
from offerd.cli import main

MASTER_IP, AGENT_IP = "127.0.0.2", "127.0.0.3"


@pytest.fixture(scope="session")
def security(tmp_path_factory):
    folder = tmp_path_factory.mktemp("security") / "made"
    assert main(["init-security", str(folder), "--masters", MASTER_IP, "--agents", AGENT_IP]) == 0
    return folder


class Daemon:
    def __init__(self, directory, mode, *flags, command=OFFERD, **variables):
        self.work_dir, self.log = directory / mode, directory / f"{mode}.log"
        (self.work_dir / "address").unlink(missing_ok=True)
        with self.log.open("ab") as log:
            command = [*command, mode, f"--work_dir={self.work_dir}", *flags]
            self.process = subprocess.Popen(
                command, env=os.environ | {"MESOS_PORT": "0"} | variables, stdout=log, stderr=log
            )

    @property
    def address(self):
        def read():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(FileNotFoundError):
                return (self.work_dir / "address").read_text()

        return eventually(read, 60)

    def fetch(self, path, context, body=None, auth="", **headers):
        """Without TLS if there is no context."""
        if context:
            connection = http.client.HTTPSConnection(self.address, timeout=30, context=context)
        else:
            connection = http.client.HTTPConnection(self.address, timeout=30)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if auth:
            headers["Authorization"] = f"Basic {b64encode(auth.encode()).decode()}"
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def wait_for_log(self, text):
        eventually(lambda: text in self.log.read_text(), explain=self.log.read_text)

    def stop(self):
        self.process.terminate()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **variables):
            daemon = Daemon(tmp_path, *arguments, **variables)
            stack.callback(daemon.stop)
            return daemon

        yield start


@pytest.fixture(scope="module")
def secured(security, tmp_path_factory):
    """A master, its agent, and the environment of a client."""
    directory = tmp_path_factory.mktemp("secured")
    with contextlib.ExitStack() as stack:
        master = Daemon(directory, "master", f"--ip={MASTER_IP}", f"--security_dir={security}/masters/{MASTER_IP}")
        stack.callback(master.stop)
        flags = [f"--master={master.address}", "--registration_backoff_factor=10ms", "--no-switch_user"]
        agent = Daemon(directory, "agent", f"--ip={AGENT_IP}", f"--security_dir={security}/agents/{AGENT_IP}", *flags)
        stack.callback(agent.stop)
        config = shutil.copytree(security / "client", directory / "offerd") / "config.toml"
        config.write_text(config.read_text().replace(f"{MASTER_IP}:5050", master.address))
        master.wait_for_log("agent registered")
        yield master, agent, os.environ | {"XDG_CONFIG_HOME": str(directory)}


def trusting(security, identity=None):
    context = ssl.create_default_context(cafile=security / "ca" / "ca.pem")
    if identity:
        context.load_cert_chain(security / identity / "cert.pem", security / identity / "key.pem")
    return context


def operator_of(security, file="ca/credentials"):
    return ":".join((security / file).read_text().split()[:2])


def agents_of(master, context, auth=""):
    return json.loads(master.fetch("/slaves", context, auth=auth)[1])["slaves"]
