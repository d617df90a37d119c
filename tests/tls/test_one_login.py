"""The master's tokens for agents, agents' own identities, joining and renewal, on real daemons."""

import json
import shutil
import signal
import ssl
from datetime import timedelta

import pytest
from cryptography import x509

from harness.waiting import eventually
from offerd.cli import main
from offerd.net.auth import login_tokens
from offerd.net.auth.login_tokens import TokenReader, TokenSigner

from .site import FIRST, SECOND, Site

NEW = "127.0.0.7"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        site.start()
        yield site


def test_a_token_is_good_only_at_its_agent_and_no_secret_is_asked_for(site):
    login = site.login(site.admin, site.first)
    assert not login["may_send_secret"]
    assert [site.status(it, login["token"]) for it in (site.first, site.second, site.master)] == [200, 401, 401]
    assert site.master.fetch(f"/offerd/token?agent={site.first.address}", site.tls)[0] == 401


def test_revoking_a_user_ends_her_sessions_on_agents(site):
    alice, bob = site.add_user("alice"), site.add_user("bob")
    job = site.spawn("run", "--name=hers", "--", "sh", "-c", "echo up; sleep 100", user="alice")
    assert job.stdout.readline() == "up\n"
    commands = ("exec", "hers", "--", "sh", "-c", "echo up; sleep 100"), ("logs", "-f", "hers")
    hers, admins = [site.spawn(*it, user="alice") for it in commands], site.spawn(*commands[0])
    assert [it.stdout.readline() for it in (*hers, admins)] == ["up\n"] * 3
    [task] = json.loads(site.master.fetch("/tasks", site.tls, auth=alice)[1])["tasks"]
    through_master = f"/offerd/sandbox/read?id={task['id']}&framework={task['framework_id']}&path=stdout"
    assert site.master.fetch(through_master, site.tls, auth=alice) == (200, b"up\n")
    tokens = [site.login(it, site.second)["token"] for it in (alice, bob)]
    site.run("user", "revoke", "alice", "--yes")
    assert all(it.wait(30) for it in hers)
    assert [site.status(site.second, it) for it in tokens] == [401, 200]


def test_tokens_outlast_a_master_and_a_revocation_reaches_an_agent_that_was_away(site):
    carol, dave = site.add_user("carol"), site.add_user("dave")
    earlier = [site.login(it, site.first)["token"] for it in (carol, dave)]
    port = site.master.address.rpartition(":")[2]
    site.first.process.send_signal(signal.SIGSTOP)
    try:
        site.master.stop()
        site.start_master(f"--port={port}")
        assert site.master.address
        site.run("user", "revoke", "carol", "--yes")
    finally:
        site.first.process.send_signal(signal.SIGCONT)
    site.expect_agents(2)
    assert [site.status(site.first, it) for it in (*earlier, site.login(dave, site.first)["token"])] == [401, 200, 200]


def test_a_viewer_reads_an_agents_metrics_through_the_master(site):
    path, viewer = f"/offerd/agent-metrics?agent={site.first.address}", site.add_user("grafana", "--viewer")
    status, text = site.master.fetch(path, site.tls, auth=viewer)
    assert status == 200 and b"offerd_agent_registered 1" in text


def test_an_identity_can_only_be_its_own_agent(site):
    first, second = (site.keys / "agents" / ip for ip in (FIRST, SECOND))
    for file in ("credential", "http_credentials"):
        stolen = ":".join((first / file).read_text().split())
        assert [it.fetch("/state", site.tls, auth=stolen)[0] for it in (site.master, site.second)] == [401, 401]
    site.second.process.kill()
    site.second.process.wait()
    shutil.copytree(site.second.work_dir, site.folder / "copy" / "agent", ignore=shutil.ignore_patterns("supervisor"))
    site.second = site.agent(SECOND, second)
    site.expect_agents(2)
    impostors = {
        f"belongs to 'agent/{SECOND}'. Start": site.agent(FIRST, first, f"--hostname={SECOND}", name="copy"),
        "is only for the agent with": site.agent(SECOND, second, f"--credential={first}/credential", name="there"),
        f"hostname {SECOND} belongs to": site.agent(FIRST, first, f"--hostname={SECOND}", name="named"),
    }
    for reason, agent in impostors.items():
        agent.wait_for_log(reason)
        agent.stop()
    site.expect_agents(2)


def test_a_machine_joins_once_and_is_revoked(site):
    token, own = site.run("invite", NEW).strip(), site.folder / "joined"
    assert "not a whole token" in site.run("join", token[:-9], "--out", own, fails=True)
    site.run("join", token, "--out", own)
    assert "is used" in site.run("join", token, "--out", site.folder / "again", fails=True)
    agent = site.agent(NEW, own)
    site.expect_agents(3)
    site.run("user", "revoke", f"agent/{NEW}", "--yes")
    agent.process.wait(30)
    site.expect_agents(2)
    site.run("join", site.run("invite", NEW), "--out", site.folder / "anew")
    assert site.agent(NEW, own, name="revoked").process.wait(30)
    assert (own / "credential").read_text() != (site.folder / "anew" / "credential").read_text()
    assert "expired" in site.run("join", site.run("invite", NEW, "--ttl=1ms"), "--out", own, fails=True)


def test_certificates_are_renewed_without_a_restart(site):
    def served(daemon):
        pem = ssl.get_server_certificate(tuple(daemon.address.split(":")))
        return x509.load_pem_x509_certificate(pem.encode())

    before = {it: served(it) for it in (site.master, site.first)}
    (site.keys / "agents" / FIRST / "ca.pem").write_text("half a file")
    site.first.wait_for_log("keeping the certificates in use")
    assert served(site.first) == before[site.first]
    assert main(["init-security", str(site.keys), "--renew"]) == 0
    eventually(lambda: all(served(it) != old for it, old in before.items()))
    new = served(site.master)
    assert new.not_valid_after_utc - new.not_valid_before_utc <= timedelta(days=825)
    metrics = site.master.fetch("/metrics", site.tls, auth=site.admin)[1].decode()
    [line] = [it for it in metrics.splitlines() if 'expiry_timestamp_seconds{certificate="own"}' in it]
    assert float(line.split()[1]) == new.not_valid_after_utc.timestamp()
    assert site.run("run", "--", "echo", "on") == "on\n"


def test_a_token_expires_and_needs_the_masters_key(monkeypatch):
    signer, reader = TokenSigner(), TokenReader(lambda: "here")
    reader.trust(signer.public_key, {})
    assert reader.read(signer.sign("here", 0, {"principal": "a"}).encode())
    assert not reader.read(TokenSigner().sign("here", 0, {"principal": "a"}).encode())
    monkeypatch.setattr(login_tokens, "TOKEN_SECONDS", -login_tokens.CLOCK_SKEW_SECONDS - 1)
    assert not reader.read(signer.sign("here", 0, {"principal": "a"}).encode())
