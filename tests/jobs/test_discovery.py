"""The real Traefik and Prometheus, with the configurations in the manual and in deploy/.

Each test runs in a network namespace that has only loopback, so it needs root. Both programs must be on the PATH.
"""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import threading
import time
from base64 import b64encode
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from ha import zookeeper
from harness.cluster import OFFERD, DaemonProcess
from harness.waiting import becomes, eventually
from offerd.runtime.supervisor.system import linux
from tls.site import SECOND, Site

pytestmark = [
    pytest.mark.interop,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ("traefik", "prometheus", "ip"))),
        reason="needs root, ip, traefik and prometheus",
    ),
]

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/guides/discovery.md").read_text()
CONFIGS = re.findall(r"^```yaml\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
TRAEFIK, PROMETHEUS, SECURE_PROMETHEUS, SECURE_TRAEFIK, TRAEFIK_FOR_MASTERS, MASTERS = CONFIGS
TRAEFIK_PORT, PROMETHEUS_PORT = 8080, 9090
PATIENCE = 120

SERVICE = """
[service.web]
command = ["sh", "-c", "echo {version} > index.html; echo web_up 1 > metrics; exec {program} $OFFERD_PORT"]
count = 3
cpus = 0.1
mem = "64M"
ports = 1
health = {{ http = "/", interval = "1s" }}
hosts = ["www.example.com"]
"""


@pytest.fixture(autouse=True)
def only_loopback():
    """Move this thread, and so the threads and processes that it starts, to a new network namespace."""
    with Path("/proc/thread-self/ns/net").open() as outside:
        linux.leave_network_namespace()
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            linux.join_network_namespace(outside.fileno())


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Programs() as programs:
        yield programs


class Programs(contextlib.ExitStack):
    def traefik(self, config, master):
        quiet = "global: {checkNewVersion: false, sendAnonymousUsage: false}\n"
        self._start("traefik", quiet + config.replace("master1:5050", master), "--configFile=traefik.yml")

    def prometheus(self, config, master):
        fast = "global: {scrape_interval: 1s, evaluation_interval: 1s}\n"
        config = fast + config.removeprefix("global:\n  scrape_interval: 15s\n").replace("master1:5050", master)
        self._start("prometheus", config, f"--web.listen-address=127.0.0.1:{PROMETHEUS_PORT}")

    def _start(self, name, config, *arguments):
        Path(f"{name}.yml").write_text(config)
        process = DaemonProcess([name, *arguments], Path(f"{name}.log"))
        process.spawn()
        self.callback(process.kill)


def get(port, path="/", host="web"):
    """The body of a good answer, and otherwise the status or the error."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        try:
            connection.request("GET", path, headers={"Host": host})
            response = connection.getresponse()
            return response.read().decode().strip() if response.status == 200 else response.status
        except (OSError, http.client.HTTPException) as error:
            return type(error)


def ask_prometheus(path, key):
    answer = get(PROMETHEUS_PORT, f"/api/v1/{path}")
    return json.loads(answer)["data"][key] if isinstance(answer, str) else []


def scraped(job):
    targets = [it for it in ask_prometheus("targets", "activeTargets") if it["labels"]["job"] == job]
    return sorted(it["labels"]["instance"] if it["health"] == "up" else it["lastError"] for it in targets)


@contextlib.contextmanager
def steady_requests():
    answers, stop = Counter(), threading.Event()

    def ask():
        while not stop.wait(0.02):
            answers[get(TRAEFIK_PORT)] += 1

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield answers
    finally:
        stop.set()
        thread.join()


def service_file(version, program="python3 -m http.server", more=""):
    Path("web.toml").write_text(SERVICE.format(version=version, program=program) + more)
    return "web.toml"


def run_offerd(master, *arguments, fails=False):
    command = [*OFFERD, *arguments, "--master", master.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert bool(done.returncode) == fails, done.stderr
    return done.stdout.split()


def with_masters(*addresses):
    """Write the manual's masters.yml for these masters."""
    servers = json.dumps([{"url": it} for it in addresses])
    Path("masters.yml").write_text(re.sub(r"servers: .*", f"servers: {servers}", MASTERS))


def test_no_request_fails_through_updates_a_drain_and_a_restart(cluster, programs):
    def settled():
        """Wait until the old instances are gone, and Traefik has read the endpoints again."""
        becomes(lambda: len(offerd("ps", "--quiet", "--state", "active")), 3, PATIENCE)
        time.sleep(6)
        return set(answers)

    master = cluster.start_master(jobs=True)
    offerd = partial(run_offerd, master)
    agents = [
        cluster.add_agent(f"cpus:2;mem:1024;disk:1024;ports:[{port}-{port + 99}]", hostname=f"127.0.0.{number}")
        for number, port in ((2, 31000), (3, 32000))
    ]
    programs.traefik(TRAEFIK, master.address)
    programs.prometheus(PROMETHEUS, master.address)
    offerd("apply", service_file("v1"), "--wait")
    becomes(lambda: get(TRAEFIK_PORT, host="www.example.com"), "v1", PATIENCE)

    with steady_requests() as answers:
        offerd("apply", service_file("v2"), "--wait")
        assert settled() == {"v1", "v2"}, answers
        answers.clear()
        offerd("apply", service_file("v3", "sleep", 'update_deadline = "5s"'), "--wait", fails=True)
        assert settled() == {"v2"}, answers

        before = offerd("endpoints", "web")
        offerd("drain", agents[0].id, "--yes")
        assert settled() == {"v2"}, answers
        after = offerd("endpoints", "web")
        assert (len(after), after != before) == (3, True)

        master.kill()
        time.sleep(6)
        master.start()
        assert settled() == {"v2"}, answers
        assert offerd("endpoints", "web") == after

    becomes(lambda: scraped("services"), sorted(after), PATIENCE)
    assert [it["metric"]["service"] for it in ask_prometheus("query?query=web_up", "result")].count("web") >= 3
    offerd("remove", "web", "--yes")
    becomes(lambda: get(TRAEFIK_PORT), 404, PATIENCE)


def test_no_request_fails_through_an_election_and_an_update_after_it(tmp_path, programs):
    (tmp_path / "zookeeper").mkdir()
    with (
        zookeeper.running(tmp_path / "zookeeper") as client,
        contextlib.closing(zookeeper.ElectedCluster(tmp_path, client, "/offerd")) as cluster,
    ):
        first, second = (cluster.add_master(jobs=True, zk_session_timeout="4secs") for _ in range(2))
        cluster.add_agent(hostname="127.0.0.1")
        with_masters(*(f"http://{it.address}" for it in (first, second)))
        Path("masters.yml").write_text(Path("masters.yml").read_text().partition("        serversTransport:")[0])
        programs.traefik(TRAEFIK_FOR_MASTERS.partition("    headers:")[0], "")
        programs.prometheus(PROMETHEUS, "127.0.0.1:5049")
        run_offerd(first, "apply", service_file("v1"), "--wait")
        becomes(lambda: get(TRAEFIK_PORT), "v1", PATIENCE)
        with steady_requests() as answers:
            first.kill()
            eventually(second.leads, PATIENCE)
            run_offerd(second, "apply", service_file("v2"), "--wait")
            becomes(lambda: len(run_offerd(second, "ps", "--quiet", "--state", "active")), 3, PATIENCE)
            becomes(lambda: scraped("services"), sorted(run_offerd(second, "endpoints", "web")), PATIENCE)
        assert set(answers) == {"v1", "v2"}, answers


@pytest.mark.parametrize("traefik", [SECURE_TRAEFIK, TRAEFIK_FOR_MASTERS], ids=["direct", "through itself"])
def test_a_viewer_finds_services_and_metrics_on_a_secured_cluster(tmp_path, programs, traefik):
    with Site(tmp_path) as site:
        site.start()
        login = site.add_user("monitor", "--viewer")
        Path("offerd-secret").write_text(login.partition(":")[2] + "\n")
        shutil.copy(site.keys / "ca/ca.pem", ".")
        shutil.copy(ROOT / "deploy/alerts.yml", ".")
        agents = sorted(it.address for it in (site.first, site.second))
        config = (ROOT / "deploy/prometheus.yml").read_text().replace(', "master2:5050", "master3:5050"', "")
        config = config.replace("192.0.2.101:5051", agents[0]).replace("192.0.2.102:5051", agents[1])
        programs.prometheus(config + SECURE_PROMETHEUS.removeprefix("scrape_configs:\n"), site.master.address)
        with_masters(f"https://{site.master.address}")
        programs.traefik(traefik.replace("LOGIN", b64encode(login.encode()).decode()), site.master.address)
        site.run("quota", "web", "--limit", "cpus:1")
        site.run("deactivate", SECOND)  # The two agents offer the same ports of this machine.
        site.run("apply", service_file("v1"), "--wait")

        becomes(lambda: get(TRAEFIK_PORT), "v1", PATIENCE)
        becomes(lambda: scraped("services"), sorted(site.run("endpoints", "web").split()), PATIENCE)
        becomes(lambda: (scraped("offerd-master"), scraped("offerd-agent")), ([site.master.address], agents), PATIENCE)

        def alerts():
            [group] = ask_prometheus("rules", "groups")
            return {
                it["name"]: it["state"] for it in group["rules"] if (it["health"], it["state"]) != ("ok", "inactive")
            }

        becomes(alerts, {}, PATIENCE)
        rules = "\n".join(it["query"] for it in ask_prometheus("rules", "groups")[0]["rules"])
        stored = json.loads(get(PROMETHEUS_PORT, "/api/v1/label/__name__/values"))["data"]
        assert set(re.findall(r"\b(?:offerd|process)_\w+", rules)) - set(stored) == set()

        site.master.stop()
        eventually(lambda: alerts().keys() == {"OfferdNoLeader", "OfferdDaemonDown"}, PATIENCE, alerts)
