"""Networks, with the real plug-ins and runc. All of this runs in a network namespace that stands for the machine."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import messages as m
from harness.cluster import OFFERD, Cluster, is_running
from harness.waiting import becomes, eventually, stays
from offerd.runtime.network import cni, namespace
from offerd.runtime.network.settings import USUAL_PLUGINS_DIRS
from offerd.runtime.supervisor.stopping import end_all_tasks

from . import registry as registries
from .test_agent import sandbox, task
from .test_images import docker

SERVE = "hostname > index.html; exec busybox httpd -f -p 80"
ECHO_UDP = """exec python3 -c 'import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.bind(("", 53))
while True: s.sendto(*s.recvfrom(99))'"""
QUICK = {"delay_seconds": 0, "interval_seconds": 0.1, "grace_period_seconds": 60}
AT_ONCE = {"grace_period": {"nanoseconds": 0}}


class Site:
    """A cluster with one agent. Each start of an agent has a mount namespace of its own, for /run."""

    def __init__(self, directory):
        self.cluster, self.directory = Cluster(directory), directory
        for name in ("run", "networks", "plugins"):
            (directory / name).mkdir()
        dns = {"mesos": [{"network_mode": "CNI", "network_name": "mapped", "dns": {"nameservers": ["10.9.9.9"]}}]}
        self.agent = self.add_agent(31000, default_container_dns=json.dumps(dns))
        self.framework = self.cluster.subscribe(checkpoint=True)

    def add_agent(self, first_port, **flags):
        own_run = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /run && exec "$@"', str(self.directory / "run")]
        return self.cluster.add_agent(
            f"cpus:16;mem:4096;disk:4096;ports:[{first_port}-{first_port + 99}]",
            command=[*own_run, *OFFERD],
            network_cni_config_dir=str(self.directory / "networks"),
            network_cni_plugins_dir=f"{self.directory / 'plugins'}:{USUAL_PLUGINS_DIRS}",
            **flags,
        )

    def define(self, name, **config):
        (self.directory / "networks" / name).write_text("\ufeff" + json.dumps({"name": name, **config}) + "\r\n")

    def plugin(self, name, script):
        (path := self.directory / "plugins" / name).write_text(f"#!/bin/sh\ncd {self.directory}\n{script}")
        path.chmod(0o755)

    def bridge(self, device, subnet):
        ipam = {"type": "host-local", "subnet": subnet, "dataDir": "/run/leases", "routes": [{"dst": "0.0.0.0/0"}]}
        return {"type": "bridge", "bridge": device, "isGateway": True, "ipMasq": True, "ipam": ipam}

    def launch(self, name, script, container, *ports, agent=None, **fields):
        agent = agent or self.agent
        resources = [m.ports(*((port, port) for port in ports))] if ports else []
        self.framework.offers(agent, cpus=16 - len(self.live(agent)))
        self.framework.launch(agent, task(agent, name, script, *resources, container=container, **fields))

    def live(self, agent):
        return json.loads(agent.request("GET", "/containers").body)

    def run(self, name, *arguments, **fields):
        """Launch a task, and return its address once it runs."""
        self.launch(name, *arguments, **fields)
        return address_in(self.framework.update(name, state="TASK_RUNNING"))

    def output(self, name, *arguments, **fields):
        self.launch(name, *arguments, **fields)
        self.framework.update(name, state="TASK_FINISHED")
        return (sandbox(self.agent, self.framework, name) / "stdout").read_text()

    def refusal(self, name, container, *ports):
        self.launch(name, "true", container, *ports)
        return self.framework.update(name, state="TASK_FAILED", reason="REASON_CONTAINER_LAUNCH_FAILED")["message"]

    def kill(self, *names):
        for name in names:
            self.framework.kill(name)
            self.framework.update(name, state="TASK_KILLED")

    def keepers(self):
        """Those that the records name. A keeper is ended before its record is removed."""
        records = self.directory.glob("agent*/networks/*/record.json")
        return [psutil.Process(json.loads(record.read_text())["keeper"][0]) for record in records]

    def remains(self):
        """All that belongs to one container: its interface, its rules, its lease and its record."""
        links = registries.run("ip", "-o", "link", "show", "type", "veth").splitlines()
        rules = [it for it in registries.run("iptables-save").splitlines() if "/32" in it or "CNI-DN-" in it]
        return [*links, *rules, *self.directory.glob("run/**/10.*"), *self.directory.glob("agent*/networks/*")]


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    programs = all(map(shutil.which, ("iptables-save", "ip", "unshare", "busybox", "python3")))
    if os.geteuid() or not programs or not shutil.which("portmap", path=USUAL_PLUGINS_DIRS):
        pytest.skip("needs root, the CNI plug-ins, iptables, iproute2 and busybox")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(namespace.entered(None))
        except PermissionError:
            pytest.skip("needs the right to make network namespaces")
        registries.run("ip", "link", "set", "lo", "up")
        registries.run("ip", "address", "add", "192.0.2.1/32", "dev", "lo")
        site = Site(tmp_path_factory.mktemp("networks"))
        stack.callback(site.cluster.close)
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    becomes(shared_site.remains, [])


def on(*names, mapped=(), **fields):
    mappings = [dict(zip(("host_port", "container_port", "protocol"), it, strict=False)) for it in mapped]
    networks = [{"name": name} for name in names]
    networks[0]["port_mappings"] = mappings
    return {"type": "MESOS", "network_infos": networks, **fields}


def address_in(status):
    return status["container_status"]["network_infos"][0]["ip_addresses"][0]["ip_address"]


def page(host, port):
    def get():
        with contextlib.suppress(OSError), socket.create_connection((host, port), 2) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.makefile().read().partition("\n\n")[2].strip()

    return eventually(get)


def test_docker_bridge_works_with_no_configuration(site, registry):
    parameters = {"add-host": "db:10.1.2.3", "dns": "10.0.0.53", "hostname": "web", "publish": "127.0.0.1:31001:80"}
    container = docker(
        registry.push_layers("app"),
        network="BRIDGE",
        port_mappings=[{"host_port": 31000, "container_port": 80}],
        parameters=[{"key": key, "value": value} for key, value in parameters.items()],
    )
    script = f"echo 10.0.0.1 own >> /etc/hosts; cat /etc/hosts /etc/resolv.conf; {SERVE}"
    health_check = {"type": "HTTP", "http": {"port": 80}, **QUICK}
    address = site.run("web", script, container, 31000, 31001, health_check=health_check, kill_policy=AT_ONCE)
    site.framework.update("web", healthy=True)
    for host, port in (("127.0.0.1", 31000), ("192.0.2.1", 31000), ("127.0.0.1", 31001), (address, 80)):
        assert page(host, port) == "web"
    lines = (sandbox(site.agent, site.framework, "web") / "stdout").read_text().splitlines()
    assert {f"{address} web", "10.1.2.3 db", "10.0.0.1 own", "nameserver 10.0.0.53"} <= set(lines)
    [listed] = site.live(site.agent)
    assert address_in({"container_status": listed["status"]}) == address
    assert listed["statistics"]["net_rx_bytes"] > 0
    assert site.output("client", "busybox wget -qO- 192.0.2.1:31000", on("bridge")) == "web\n"
    site.kill("web")


def test_no_network_has_only_loopback(site):
    output = site.output("none", "ip -o link | cut -d' ' -f2,3; hostname -i", on("none"))
    assert output == "lo: <LOOPBACK,UP,LOWER_UP>\n127.0.1.1\n"


def test_task_that_runc_starts_on_the_hosts_root_joins_its_network(site):
    container = on("bridge", hostname="confined", linux_info={"ipc_mode": "PRIVATE"})
    output = site.output("confined", "hostname; hostname -i; ip -4 -br address show eth0 | awk '{print $3}'", container)
    name, address, subnet = output.split()
    assert (name, subnet) == ("confined", f"{address}/22")


def test_nested_container_shares_its_parents_network_unless_it_names_its_own(site):
    site.launch("parent", "sleep 100", on("bridge"))
    running = site.framework.update("parent", state="TASK_RUNNING")
    parent = running["container_status"]["container_id"]

    def nest(name, **fields):
        call = {"container_id": {"value": name, "parent": parent}, "command": {"value": "hostname -i; sleep 100"}}
        return site.agent.request("POST", "/api/v1", {"type": "LAUNCH_CONTAINER", "launch_container": call | fields})

    def address_of(name):
        stdout = sandbox(site.agent, site.framework, "parent") / "containers" / name / "stdout"
        return eventually(lambda: stdout.exists() and stdout.read_text().strip())

    assert (nest("same").status, nest("own", container=on("bridge")).status) == (200, 200)
    assert address_of("same") == address_in(running) != address_of("own")
    refused = nest("greedy", container=on("bridge", mapped=[(31050, 80)]), resources=[m.ports((31050, 31050))])
    assert b"Port [31050] not included" in refused.body
    site.kill("parent")


def test_configuration_for_mesos_port_mapper_runs_without_that_plugin(site):
    delegate = site.bridge("mesos-cni0", "10.77.0.0/24")
    site.define("mapped", type="mesos-cni-port-mapper", excludeDevices=["mesos-cni0"], chain="M", delegate=delegate)
    script = f"echo $MESOS_CONTAINER_IP $LIBPROCESS_IP $(hostname -i) $(cat /etc/resolv.conf); {ECHO_UDP}"
    address = site.run("udp", script, on("mapped", mapped=[(31002, 53, "udp")]), 31002)
    (site.directory / "networks/mapped").unlink()

    def echo():
        with socket.socket(type=socket.SOCK_DGRAM) as client, contextlib.suppress(OSError):
            client.settimeout(0.2)
            client.sendto(b"hello", ("127.0.0.1", 31002))
            return client.recv(99)

    assert eventually(echo) == b"hello"
    output = (sandbox(site.agent, site.framework, "udp") / "stdout").read_text()
    assert output == f"{address} 0.0.0.0 {address} nameserver 10.9.9.9\n"
    site.kill("udp")


def test_container_joins_two_networks_and_chooses_its_address(site):
    mapper = {"type": "portmap", "capabilities": {"portMappings": True}}
    first = site.bridge("first0", "10.78.0.0/24") | {"dns": {"nameservers": ["10.78.0.1"], "search": ["a.test"]}}
    site.define("first", cniVersion="1.0.0", plugins=[first, mapper])
    site.define("second", type="ptp", ipam={"type": "host-local", "subnet": "10.79.0.0/24", "dataDir": "/run/leases"})
    container = on("first", "second", hostname="both")
    container["network_infos"][0]["ip_addresses"] = [{"ip_address": "10.78.0.42"}]
    output = site.output("two", "hostname; cat /etc/resolv.conf; ip -4 -br address | awk '{print $3}'", container)
    assert output == "both\nnameserver 10.78.0.1\nsearch a.test\n127.0.0.1/8\n10.78.0.42/24\n10.79.0.2/24\n"


def test_tasks_of_a_pod_share_one_namespace(site):
    agent, framework = site.agent, site.framework
    executor = {
        "type": "DEFAULT",
        "executor_id": m.ident("pod"),
        "framework_id": m.ident(framework.id),
        "resources": [m.cpus(0.1), m.mem(32), m.disk(32), m.ports((31003, 31003))],
        "container": on("mesos-bridge", mapped=[(31003, 80)], hostname="pod"),
    }
    command_check = {"type": "COMMAND", "command": {"value": "busybox wget -qO- 127.0.0.1"}, **QUICK}
    tasks = [
        task(agent, "server", SERVE, health_check={"type": "TCP", "tcp": {"port": 80}, **QUICK}),
        task(agent, "sidecar", "sleep 100", health_check=command_check),
    ]
    launch = m.operation("LAUNCH_GROUP", executor=executor, task_group={"tasks": tasks})
    framework.accept(framework.offers(agent, cpus=16), launch)
    [address] = {address_in(framework.update(name, healthy=True)) for name in ("server", "sidecar")}
    assert page("127.0.0.1", 31003) == page(address, 80) == "pod"
    session = [*OFFERD, "exec", f"--master={site.cluster.master.address}", "sidecar", "hostname", "-i"]
    assert subprocess.run(session, capture_output=True, text=True, timeout=60).stdout.split() == [address]
    site.kill("server")
    framework.update("sidecar", state="TASK_KILLED")


@pytest.mark.parametrize(
    ("name", "container", "cause"),
    [
        ("unknown", on("overlay"), "Unknown CNI network. This agent has bridge"),
        ("foreign", on("bridge", mapped=[(22, 22)]), "Port [22] not included in resources"),
        ("missing", on("missing"), "'calico' is not in"),
        (
            "failing",
            on("bridge", "failing"),
            "cannot join the network 'failing': the CNI plug-in 'fail' failed: no way",
        ),
    ],
)
def test_failed_launch_names_the_cause(site, name, container, cause):
    site.plugin("fail", """echo '{"code": 100, "msg": "no way"}'; exit 1""")
    site.define("missing", type="calico")
    site.define("failing", cniVersion="0.4.0", plugins=[site.bridge("failing0", "10.80.0.0/24"), {"type": "fail"}])
    assert cause in site.refusal(name, container)


def test_kill_does_not_wait_for_a_plugin(site):
    site.plugin("slow", "cat > $CNI_COMMAND.json; until [ -e go ]; do sleep 0.05; done")
    site.define("slow", cniVersion="0.4.0", plugins=[site.bridge("slow0", "10.81.0.0/24"), {"type": "slow"}])
    container = on("slow")
    container["network_infos"][0]["labels"] = labels = {"labels": [{"key": "app", "value": "shop"}]}
    site.launch("slow", "true", container)
    eventually((site.directory / "ADD.json").exists)
    reaper = next(it for it in psutil.Process(site.agent.process.pid).children() if "python" in it.name())
    reaper.children()[0].kill()  # The next supervisor does not know of the launch, which is still not lost.
    eventually(lambda: "the task supervisor died" in site.agent.log.read_text())
    site.kill("slow")
    assert "TASK_RUNNING" not in site.framework.states("slow")
    (site.directory / "go").touch()
    becomes(site.remains, [])
    given = json.loads((site.directory / "DEL.json").read_text())
    assert given["args"]["org.apache.mesos"]["network_info"] == {"name": "slow", "labels": labels}


def test_a_task_on_the_bridge_waits_only_for_an_ended_one_that_has_its_port(site):
    site.plugin("firewall", '[ "$CNI_COMMAND" = ADD ] || until [ -e left ]; do sleep 0.1; done')
    try:
        site.output("ended-0", "true", on("bridge", mapped=[(31009, 80)]), 31009)
        for number in range(1, cni.RUNS_AT_ONCE + 1):  # The last finds every turn for a detachment taken.
            site.output(f"ended-{number}", "true", on("bridge"))
        site.launch("same-port", "true", on("bridge", mapped=[(31009, 80)]), 31009)
        stays(lambda: "TASK_RUNNING" in site.framework.states("same-port"), False, 0.5)
    finally:
        (site.directory / "left").touch()
        (site.directory / "plugins/firewall").unlink()
    site.framework.update("same-port", state="TASK_FINISHED")


def test_restart_keeps_running_containers_and_undoes_half_made_ones(site):
    site.plugin("stuck", "touch stuck; until [ -e free ]; do sleep 0.05; done")
    site.define("stuck", cniVersion="0.4.0", plugins=[site.bridge("stuck0", "10.82.0.0/24"), {"type": "stuck"}])
    check = {"type": "HTTP", "http": {"port": 80, "path": "/late"}, "delay_seconds": 0, "interval_seconds": 0.1}
    address = site.run("kept", SERVE, on("bridge", mapped=[(31004, 80)], hostname="kept"), 31004, check=check)
    site.launch("half", "true", on("stuck"))
    eventually((site.directory / "stuck").exists)
    site.agent.restart()
    (site.directory / "free").touch()
    site.framework.update("half", reason="REASON_AGENT_RESTARTED")
    (sandbox(site.agent, site.framework, "kept") / "late").touch()
    status = site.framework.update("kept", check_status={"type": "HTTP", "http": {"status_code": 200}})
    assert (address_in(status), page("127.0.0.1", 31004)) == (address, "kept")
    site.kill("kept")


def test_rules_go_although_the_namespace_is_lost(site):
    """As after a reboot that restores the firewall's rules."""
    site.run("lost", "sleep 100", on("bridge", mapped=[(31005, 80)]), 31005)
    [keeper] = site.keepers()
    keeper.kill()
    site.kill("lost")


def test_two_agents_share_the_bridge_and_a_supervisor_cleans_up_alone(site):
    other = site.add_agent(32000)
    here = site.run("here", SERVE, on("bridge", hostname="here"))
    there = site.run("there", SERVE, on("bridge", mapped=[(32000, 80)], hostname="there"), 32000, agent=other)
    assert (page(here, 80), page(there, 80), page("127.0.0.1", 32000)) == ("here", "there", "there")
    keepers = site.keepers()
    other.kill()
    end_all_tasks(Path(other.flags["work_dir"]))
    assert page(here, 80) == "here"
    site.kill("here")
    becomes(lambda: [it for it in keepers if is_running(it.pid)], [])
