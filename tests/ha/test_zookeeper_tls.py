"""A real ZooKeeper that speaks TLS, and wants a certificate of each client."""

import asyncio
import contextlib
import subprocess
from dataclasses import replace

import pytest
import trustme

from harness import wire
from harness.cluster import OFFERD, claim_ports
from offerd.model.errors import InvalidError
from offerd.net.auth.certificates import key_pem, load_key
from offerd.store.zookeeper.address import TlsFiles, parse_zk, without_credentials
from offerd.store.zookeeper.session import SessionError, ZkSession

from .zookeeper import ElectedCluster, running


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A client on the plain port, and the URL of the other port."""
    folder, ca = tmp_path_factory.mktemp("zookeeper"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    ca.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
    own = ca.issue_cert(wire.HOST)
    key = key_pem(load_key(own.private_key_pem.bytes()))  # ZooKeeper reads only PKCS #8.
    (folder / "server.pem").write_bytes(key.encode() + own.cert_chain_pems[0].bytes())
    claim, ports = claim_ports()
    settings = {
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "secureClientPortAddress": wire.HOST,
        "secureClientPort": (port := next(ports)),
        "ssl.keyStore.location": folder / "server.pem",
        "ssl.trustStore.location": folder / "ca.pem",
    }
    with claim, running(folder, *(f"{name}={it}" for name, it in settings.items())) as client:
        yield client, f"zks://me:word@{wire.HOST}:{port}/mesos?ca_file={folder}/ca.pem&cert_file={folder}/client.pem"


def test_masters_agents_and_commands_work_through_it(secure, tmp_path):
    with contextlib.closing(ElectedCluster(tmp_path, secure[0], "/mesos")) as cluster:
        cluster.url = url = secure[1]
        first, second = cluster.add_master(), cluster.add_master()
        agent = cluster.add_agent()
        first.terminate()
        cluster.expect_leader(second)
        command = [*OFFERD, "run", f"--master={url}", "--", "echo", "hello"]
        assert subprocess.check_output(command, timeout=60) == b"hello\n"
        subprocess.run([*OFFERD, "registry", "--from", url, "--to", tmp_path / "a.backup"], check=True)
        assert all(b"word" not in it.log.read_bytes() for it in (first, second, agent))


def test_many_answers_at_once_all_arrive(secure):
    async def run():
        async with ZkSession(parse_zk(secure[1]), 30) as session:
            await session.result(session.client.create_async("/large", bytes(500_000)))
            session.timeout = 5  # Less than the time between pings, which would bring out an answer that is stuck.
            paths = ["/large", *["/zookeeper"] * 300]
            answers = [await session.result(it) for it in [session.client.get_async(path) for path in paths]]
            assert [len(data or b"") for data, _ in answers] == [500_000] + [0] * 300

    asyncio.run(run())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("/ca.pem", "/other-ca.pem", "issuer|self-signed"), (wire.HOST, "localhost", "mismatch"), ("&cert_file", "&", "")],
)
def test_a_failure_names_its_cause(secure, old, new, cause):
    async def run():
        address = parse_zk(secure[1].replace(old, new) if cause else secure[1].partition(old)[0])
        async with ZkSession(address, 1):
            pass

    with pytest.raises(SessionError, match=cause or "cert_file|certificate"):
        asyncio.run(run())


def test_urls():
    url = "zks://me:a?b@one:2281/mesos?ca_file=/a%26b.pem"
    assert parse_zk(url) == replace(parse_zk("zk://me:a?b@one:2281/mesos"), tls=TlsFiles("/a&b.pem"))
    assert "a?b" not in without_credentials(url)
    for bad in ("zks://one/m?ca=x", "zks://one/m?key_file=x", "zks://one/m?ca_file=", "zk://one/m?ca_file=x"):
        with pytest.raises(InvalidError, match="zks://"):
            parse_zk(bad)
