"""Uploads when the leader is lost together with its disk."""

import random
import shutil
from pathlib import Path

from harness.jobs import Jobs
from harness.waiting import eventually
from offerd.cli import main

from .test_election import SHORT


def copies(master):
    return list(Path(master.flags["work_dir"]).glob("uploads/" + "[0-9a-f]" * 32))


def lose(master):
    master.kill()
    shutil.rmtree(master.flags["work_dir"])


def test_a_job_that_waits_keeps_its_upload_through_the_loss_of_both_masters_in_turn(elected, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "data").write_bytes(random.Random(1).randbytes(5 << 20))
    first, second = (elected.add_master(jobs=True, **SHORT) for _ in range(2))
    compare = ["cmp", "data", str(folder / "data")]
    assert not main(["submit", "--master", first.address, "--upload", str(folder), *compare])
    lose(first)
    elected.expect_leader(second)
    first.start()
    eventually(lambda: copies(first))
    lose(second)
    elected.expect_leader(first)
    elected.add_agent()
    assert Jobs(first).wait("1")["state"] == "succeeded"
