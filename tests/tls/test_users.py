"""Users of a secured cluster who share an account, are revoked, or need client certificates."""

import http.client
import json
import os
import socket

import pytest

from access.people import User
from harness.cluster import USER
from harness.waiting import eventually
from offerd import Upload
from uploads.projects import write

from .conftest import MASTER_IP, trusting
from .site import FIRST, Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        site.start()
        yield site


def test_users_who_share_an_account_keep_their_logs_apart_after_an_agents_restart(site):
    alice, bob = site.add_user("alice", "--run-as", USER), site.add_user("bob", "--run-as", USER)
    site.run("run", f"--constraint=hostname={FIRST}", "--", "echo", "hers", user="alice")
    [stdout] = site.first.work_dir.glob("slaves/*-*/frameworks/*/executors/*/runs/*-*/stdout")
    site.first.stop()
    site.first = site.agent(FIRST, site.keys / "agents" / FIRST)
    path = f"/offerd/token?agent={site.first.address}"
    eventually(lambda: site.master.fetch(path, site.tls, auth=alice)[0] == 200)

    def read(user):
        token = site.login(user, site.first)["token"]
        return site.first.fetch(f"/files/download?path={stdout}", site.tls, Authorization=f"Bearer {token}")

    assert read(alice) == (200, b"hers\n")
    assert read(bob)[0] == 403


def test_a_revocation_with_teardown_leaves_no_job_service_or_schedule_and_later_attempts_are_audited(site):
    site.add_user("dave", "--run-as", USER)
    sleep = 'command = ["sleep", "100"]\ncpus = 0.1\n'
    (file := site.folder / "work.toml").write_text(f'[service.shop]\n{sleep}[job.tick]\n{sleep}schedule = "@yearly"')
    site.run("apply", file, "--wait", user="dave")
    site.run("submit", "--cpus=1000", "--", "true", user="dave")
    assert "Cancelled 1 job." in site.run("user", "revoke", "dave", "--teardown", "--yes")

    def left():
        paths = "/offerd/jobs/services", "/offerd/jobs/schedules"
        return [json.loads(site.master.fetch(it, site.tls, auth=site.admin)[1]) for it in paths]

    eventually(lambda: left() == [[], []])
    for login in ("dave:wrong", "a-secret-by-mistake:"):
        assert site.master.fetch("/roles", site.tls, auth=login)[0] == 401
    lines = map(json.loads, (site.master.work_dir / "audit.log").read_text().splitlines())
    assert [it.get("claimed") for it in lines if it["action"] == "GET /roles"] == ["dave", None]


def test_the_digest_of_an_upload_gives_another_user_nothing(site, tmp_path):
    folder = write(tmp_path / "project", {"secret": "hers"})
    digest, on_first = Upload.of_folder(folder).digest, f"--constraint=hostname={FIRST}"
    _, guesser = (site.add_user(name, "--run-as", USER) for name in ("uploader", "guesser"))
    job = site.run("submit", "--upload", folder, on_first, "--wait", "cp", "secret", "copy", user="uploader").strip()
    through_a_task = site.spawn("run", f"--env=OFFERD_UPLOAD={digest}", on_first, "ls", "-R", user="guesser")
    with socket.socket() as dead:  # She lists a master that is down first, as after a failover.
        dead.bind((MASTER_IP, 0))
        config, listed = site.folder / "uploader/config.toml", f'"https://{MASTER_IP}:{dead.getsockname()[1]}", '
        config.write_text(config.read_text().replace("masters = [", f"masters = [{listed}"))
        assert listed in config.read_text()
        site.run("cp", f"{job}:copy", tmp_path, user="uploader")
    assert (tmp_path / "copy").read_text() == "hers"
    assert "has no upload" in site.run("submit", "--upload", digest, "true", user="guesser", fails=True)
    assert json.loads(site.master.fetch("/offerd/jobs/uploads", site.tls, auth=guesser)[1])["of_ended"] == []
    by_digest = json.dumps({"name": digest[7:39], "offset": 0})
    assert site.master.fetch("/offerd/uploads/copy", site.tls, by_digest, auth=guesser)[0] == 404
    shown, errors = through_a_task.communicate(timeout=60)
    assert not shown and "no such upload of this task's user" in errors


def test_an_agent_takes_orders_from_a_master_of_any_local_user_who_has_its_certificate(site):
    if os.geteuid():
        pytest.skip("only root can start a process as another user")
    nobody, (ip, port) = User("nobody"), site.second.address.split(":")
    link = http.client.HTTPSConnection(ip, int(port))
    plain = nobody.connect(int(port), MASTER_IP, ip)
    link.sock = trusting(site.keys, f"masters/{MASTER_IP}").wrap_socket(plain, server_hostname=ip)
    link.request("POST", "/slave(1)/offerd.Unknown", b"", {"Libprocess-From": f"master@{site.master.address}"})
    assert link.getresponse().status == 202
    link.close()
    nobody.close()


def test_a_new_user_and_a_new_machine_get_the_certificate_that_the_master_asks_for(site):
    port = site.master.address.rpartition(":")[2]
    site.master.stop()
    site.start_master(f"--port={port}", "--tls_require_client_cert")
    assert site.master.address
    site.add_user("carol", "--run-as", USER)
    assert site.run("run", "--", "echo", "in", user="carol") == "in\n"
    site.run("join", site.run("invite", "127.0.0.7"), "--out", site.folder / "joined", user="carol")
    assert (site.folder / "joined" / "credential").exists()
