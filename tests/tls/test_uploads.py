"""Uploads on a cluster with TLS and users."""

import getpass
import json

from offerd import Upload
from uploads.projects import write

from .site import FIRST, Site


def test_a_digest_gives_another_user_nothing(tmp_path):
    folder = write(tmp_path / "project", {"secret": "hers"})
    digest, on_first = Upload.of_folder(folder).digest, f"--constraint=hostname={FIRST}"
    with Site(tmp_path) as site:
        site.start()
        _, bob = (site.add_user(name, "--run-as", getpass.getuser()) for name in ("alice", "bob"))
        job = site.run("submit", "--upload", folder, on_first, "--wait", "cp", "secret", "copy", user="alice").strip()
        through_a_task = site.spawn("run", f"--env=OFFERD_UPLOAD={digest}", on_first, "ls", "-R", user="bob")
        site.run("cp", f"{job}:copy", tmp_path, user="alice")
        assert (tmp_path / "copy").read_text() == "hers"
        assert "has no upload" in site.run("submit", "--upload", digest, "true", user="bob", fails=True)
        assert json.loads(site.master.fetch("/offerd/jobs/uploads", site.tls, auth=bob)[1])["of_ended"] == []
        by_digest = json.dumps({"name": digest[7:39], "offset": 0})
        assert site.master.fetch("/offerd/uploads/copy", site.tls, by_digest, auth=bob)[0] == 404
        shown, errors = through_a_task.communicate(timeout=60)
        assert not shown and "no such upload of this task's user" in errors
