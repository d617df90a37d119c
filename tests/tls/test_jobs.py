"""The jobs framework of a secured cluster, as an ordinary user meets it."""

import json

from harness.cluster import USER

from .site import Site


def test_a_users_job_runs_under_client_certificates_and_its_logs_outlive_its_framework(tmp_path):
    with Site(tmp_path) as site:
        site.start()
        for name in ("alice", "bob"):
            site.add_user(name, "--run-as", USER if name == "alice" else "nobody")
        job = site.run("submit", "--", "echo", "hers", user="alice").strip()
        site.run("wait", job, user="alice")
        [framework] = json.loads(site.master.fetch("/frameworks", site.tls, auth=site.admin)[1])["frameworks"]
        assert framework["principal"] == "alice"
        body = f"frameworkId={framework['id']}"
        assert site.master.fetch("/teardown", site.tls, body, auth=site.admin)[0] == 200

        port = site.master.address.rpartition(":")[2]
        site.master.stop()
        site.start_master(f"--port={port}", "--tls_require_client_cert")
        for user in ("alice", "bob"):
            config, identity = tmp_path / user / "config.toml", site.keys / "agents" / "127.0.0.5"
            config.write_text(
                f'{config.read_text()}cert_file = "{identity}/cert.pem"\nkey_file = "{identity}/key.pem"\n'
            )
        site.master.wait_for_log("back=2 awaited=0")
        assert site.run("logs", job, user="alice") == "hers\n"
        assert "knows no" in site.run("logs", job, user="bob", fails=True)
        site.run("wait", site.run("submit", "--", "true", user="alice").strip(), user="alice")
