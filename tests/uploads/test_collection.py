"""When the master removes an upload."""

import contextlib
import random

import pytest

from harness.waiting import becomes, eventually
from offerd import Command, Upload
from offerd.model.errors import ConflictError

from .conftest import public_cluster
from .projects import write
from .test_tasks import run_tasks


@pytest.fixture
def shared():
    """Each test here has the cluster to itself."""
    with public_cluster(upload_quota="3MB") as cluster:
        yield cluster


def restart_to_collect_quickly(master):
    """Until then, an upload outlasts any pause between its last piece and the work that needs it."""
    master.flags["upload_gc_delay"] = "1secs"
    master.restart()


def stored(cluster):
    found = set()
    for path in cluster.directory.glob("master/uploads/*"):
        with contextlib.suppress(FileNotFoundError):  # The master has just removed it.
            found.add(path.read_bytes())
    return found


def archive_of(folder):
    upload = Upload.of_folder(folder)
    return upload.read(0, upload.size)


def test_an_upload_lasts_as_long_as_work_needs_it(shared, offerd, tmp_path):
    text = '[service.kept]\ncommand = ["true"]\ncount = 0\nupload = "s"\n'
    text += '[job.nightly]\ncommand = ["cat", "word"]\nschedule = "@yearly"\nupload = "n"'
    write(tmp_path, {"in/file.toml": text, "in/s/word": "service", "in/n/word": "nightly", "run/word": "run"})
    offerd("apply", "in/file.toml")
    assert offerd("apply", "in/file.toml").count("unchanged") == 2
    ended = offerd("submit", "--upload", write(tmp_path / "j", {"word": "job"}), "--wait", "cat", "word").strip()
    assert run_tasks(shared, Command(["cat", "word"], upload="run")) == ["run"]
    service, nightly, job, run = map(archive_of, ("in/s", "in/n", "j", "run"))
    restart_to_collect_quickly(shared.master)
    eventually(lambda: run not in stored(shared))
    assert {service, nightly, job} <= stored(shared)
    assert offerd("logs", offerd("trigger", "nightly", "--wait").strip()) == "nightly"
    assert offerd("logs", offerd("resubmit", ended, "--wait").strip()) == "job"
    offerd("remove", "kept", "--yes")
    piece = f"/offerd/uploads/piece?digest=sha256:{'0' * 64}&size=4&offset=0"
    assert shared.master.request("POST", piece, b"ab", {}).json() == {"offset": 2}  # Its sender then gives up.
    becomes(lambda: list(shared.directory.glob("master/uploads/*.part")), [])
    eventually(lambda: service not in stored(shared))


def test_the_quota_gives_up_the_uploads_of_ended_jobs_and_no_others(shared, offerd, tmp_path):
    for name in "ab":
        (write(tmp_path, {f"{name}/": ""}) / name / "data").write_bytes(random.Random(name).randbytes(2 << 20))
    waiting = offerd("submit", "--upload=a", "--cpus=1000", "true").strip()
    restart_to_collect_quickly(shared.master)
    with pytest.raises(ConflictError, match="limit of 3MB"):
        run_tasks(shared, Command(["true"], upload="b"))
    offerd("cancel", waiting, "--yes")

    def is_taken():
        try:
            return run_tasks(shared, Command(["true"], upload="b"))
        except ConflictError:
            return None

    eventually(is_taken)
    assert "Submit the job again from its folder" in offerd("resubmit", waiting, status=7)
