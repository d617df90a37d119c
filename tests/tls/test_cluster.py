"""A cluster that `offerd init-security` set up, and one that Mesos's variables did."""

import http.client
import socket
import ssl
import subprocess
import tomllib

import pytest
import trustme

from harness.cluster import OFFERD
from harness.waiting import eventually
from offerd.cli import main
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.sizes import MAX_BODY_BYTES

from .conftest import AGENT_IP, MASTER_IP, agents_of, operator_of, trusting


def test_the_command_line_runs_a_task_and_reads_its_output(secured):
    _, _, environment = secured
    command = [*OFFERD, "run", "--", "sh", "-c", 'head -1 "$LIBPROCESS_SSL_CA_FILE"']
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "-----BEGIN CERTIFICATE-----\n"), done.stderr


def test_exec_streams_both_ways(secured):
    environment = secured[2]
    command = [*OFFERD, "run", "--name=host", "--", "sh", "-c", "echo up; sleep 100"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"up\n"
            data, command = b"line\n" * 500_000, [*OFFERD, "exec", "-i", "host", "--", "cat"]
            done = subprocess.run(command, env=environment, input=data, capture_output=True, timeout=60)
            assert (done.returncode, done.stdout == data) == (0, True), done.stderr
        finally:
            job.terminate()


def test_each_daemon_wants_tls_and_its_own_secret(secured, security):
    master, agent, _ = secured
    context, secrets = (
        trusting(security),
        [operator_of(security), operator_of(security, f"agents/{AGENT_IP}/http_credentials")],
    )
    for daemon, (right, wrong) in ((master, secrets), (agent, secrets[::-1])):
        assert daemon.fetch("/state", None, auth=right) == (400, b"This port speaks TLS: use https://")
        assert [daemon.fetch("/state", context, auth=it)[0] for it in ("", wrong, right)] == [401, 401, 200]
        shown = daemon.fetch("/flags", context, auth=right)[1].decode() + daemon.log.read_text()
        assert right.partition(":")[2] not in shown


def test_a_refusal_reaches_a_caller_who_is_still_sending(secured, security):
    assert secured[0].fetch("/api/v1", trusting(security), b" " * (MAX_BODY_BYTES + 1))[0] == 413


def test_a_v0_executor_on_the_agents_machine_may_do_without_tls(secured):
    hello = internal.RegisterExecutorMessage(framework_id={"value": "f"}, executor_id={"value": "unknown"})
    with socket.create_server(("127.0.0.1", 0)) as port:
        port.settimeout(30)
        sender, path = f"executor@127.0.0.1:{port.getsockname()[1]}", f"/slave(1)/{hello.DESCRIPTOR.full_name}"
        secured[1].fetch(path, None, hello.SerializeToString(), Libprocess_From=sender)
        port.accept()[0].close()  # The agent tries TLS first.
        with port.accept()[0] as link:
            assert b"ShutdownExecutorMessage" in link.recv(4096)


@pytest.mark.parametrize("identity", [None, "client", f"agents/{AGENT_IP}"])
def test_an_agent_takes_orders_only_with_its_masters_certificate(secured, security, identity):
    master, agent, _ = secured
    context = trusting(security, identity)
    link = http.client.HTTPSConnection(agent.address, context=context, source_address=(MASTER_IP, 0))
    path = f"/slave(1)/{internal.ShutdownMessage.DESCRIPTOR.full_name}"
    link.request("POST", path, b"", {"Libprocess-From": f"master@{master.address}"})
    answer = link.getresponse()
    assert answer.status == 403 and b"certificate" in answer.read()
    link.close()


def test_an_agent_refuses_a_master_whose_certificate_is_for_another_address(start, security):
    master = start("master", "--ip=127.0.0.4", f"--security_dir={security}/masters/{MASTER_IP}")
    agent = start("agent", f"--master={master.address}", f"--security_dir={security}/agents/{AGENT_IP}")
    master.wait_for_log("peers will refuse this daemon's certificate")
    agent.wait_for_log("IP address mismatch")


def test_mesos_variables_turn_on_tls_with_client_certificates(start, tmp_path):
    """As many clusters' do, the certificate has only a name."""
    ca, name = trustme.CA(), socket.getnameinfo(("127.0.0.1", 0), socket.NI_NAMEREQD)[0]
    own = ca.issue_cert(name)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    own.private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    files = {"CA_FILE": tmp_path / "ca.pem", "CERT_FILE": tmp_path / "own.pem", "KEY_FILE": tmp_path / "own.pem"}
    variables = {f"LIBPROCESS_SSL_{key}": str(it) for key, it in (files | {"ENABLED": 1, "REQUIRE_CERT": 1}).items()}
    master = start("master", **variables)
    start("agent", f"--master={master.address}", "--registration_backoff_factor=10ms", **variables)
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    context.check_hostname = False
    with pytest.raises(OSError):
        master.fetch("/health", context)
    own.configure_cert(context)
    assert eventually(lambda: agents_of(master, context))


def test_a_cluster_can_change_over_a_daemon_at_a_time(cluster, security):
    own = security / "masters" / MASTER_IP
    tls = {f"tls_{name}_file": str(own / f"{name}.pem") for name in ("cert", "key", "ca")} | {"tls_allow_plain": True}
    cluster.start_master(**tls)
    cluster.add_agent()
    strict = cluster.new_agent(**tls | {"tls_allow_plain": False})
    strict.spawn()
    framework = cluster.subscribe()
    [offer] = eventually(lambda: [it for it in framework.held() if it["hostname"] == strict.hostname])
    assert offer["url"]["scheme"] == "https"
    strict.id = offer["agent_id"]["value"]
    framework.run(strict, "of an executor without TLS")


def test_init_security_keeps_secrets_private_and_adds_machines(security):
    def contents():
        return {file: file.read_bytes() for file in security.rglob("*") if file.is_file()}

    before = contents()
    assert main(["init-security", str(security), "--agents", f"{AGENT_IP}, 127.0.0.9"]) == 0
    assert contents().items() > before.items()
    public = {file.name for file in contents() if file.stat().st_mode & 0o077}
    assert public == {"ca.pem", "cert.pem"}
    added = security / "agents" / "127.0.0.9"
    elsewhere = b"".join(text for file, text in contents().items() if file.parent != added)
    for name in ("credential", "http_credentials", "jwt_secret_key"):
        assert (added / name).read_bytes().split()[-1] not in elsewhere
    assert not any(operator_of(security).partition(":")[2] in file.read_text() for file in added.iterdir())


def test_a_further_master_is_added_to_the_clients_file(tmp_path):
    for arguments in (["--masters=127.0.0.2", "--port=6000"], ["--masters=127.0.0.2,127.0.0.4"]):
        assert main(["init-security", str(tmp_path), *arguments]) == 0
    masters = tomllib.loads((tmp_path / "client" / "config.toml").read_text())["masters"]
    assert masters == ["https://127.0.0.2:6000", "https://127.0.0.4:6000"]


def test_a_tunnel_to_a_daemon_with_credentials_lacks_the_trust_of_its_user(cluster):
    master = cluster.start_master(credentials=cluster.file("all", "admin secret"))
    hosts = master.address, f"127.0.0.1:{master.port + 1}"
    assert [master.request("GET", "/state", None, {"Host": it}).status for it in hosts] == [200, 401]
