"""No master leads on a registry that has lost what a master has seen in it."""

import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from harness.cluster import Daemon
from harness.waiting import TIMEOUT, eventually
from offerd.store.group_commit import StoreError
from offerd.store.sqlite import Database
from offerd.store.zookeeper.local_copy import LocalCopy, Position

from .test_election import OURS, SHORT, offerd

REGISTRY = "/registrar(1)/registry"


def refusal(master):
    assert master.process.wait(TIMEOUT) == 1
    assert "Traceback" not in master.log.read_text()
    return master.log.read_text().splitlines()[-1]


def follow_advice(message):
    _, *arguments = shlex.split(re.search(r"'(offerd registry .*?)'", message)[1])
    assert offerd(*arguments, "--yes").returncode == 0


def copied(master):
    copy = LocalCopy(Path(master.flags["work_dir"]))
    try:
        return copy.read()
    finally:
        copy.close()


def test_leader_and_standby_refuse_a_wiped_zookeeper_and_either_restores_it(elected):
    leader, standby = elected.add_master(**SHORT), elected.add_master(**SHORT)
    assert (leader.set_weights({"a": 2}), leader.set_quota("a", limits={"cpus": 3})) == (200, 200)
    before = leader.get(REGISTRY)
    eventually(lambda: copied(standby) == copied(leader))
    for master in (leader, standby):
        master.pause()
    elected.zookeeper.delete(elected.path, recursive=True)
    for master in (leader, standby):
        master.resume()
    assert "ZooKeeper was wiped" in refusal(leader)
    follow_advice(refusal(standby))
    assert leader.log.read_text().count("event=elected") == 1
    assert "event=elected" not in standby.log.read_text()
    leader.start()
    elected.expect_leader(leader)
    assert leader.get(REGISTRY) == before


def test_a_crashed_leader_has_all_that_it_acknowledged_and_can_be_told_to_start_empty(elected):
    master = elected.add_master(**SHORT)
    assert master.set_weights({"a": 2}) == 200
    master.kill()
    elected.zookeeper.delete(elected.path, recursive=True)
    master.spawn()
    message = refusal(master)
    assert list(copied(master)["weights"]) == [b"a"]

    # Nor does it join a master that knows nothing, and has begun anew.
    newcomer = elected.new_master()
    newcomer.start()
    elected.expect_leader(newcomer)
    for weight in range(2, 6):
        assert newcomer.set_weights({"b": weight}) == 200
    master.spawn()
    assert "ZooKeeper was wiped" in refusal(master)

    shutil.rmtree(re.search(r"remove (\S+) on each", message)[1])
    master.start()
    eventually(lambda: master.redirects_to(newcomer))


def test_a_registry_that_was_set_back_is_refused_unless_an_operator_did_it(elected, tmp_path):
    master, head = elected.add_master(), f"{elected.path}/{OURS}/registry"
    assert master.set_weights({"early": 2}) == 200
    assert offerd("registry", "--from", elected.url, "--to", tmp_path / "early.backup").returncode == 0
    early = elected.zookeeper.get(head)[0]
    assert master.set_weights({"late": 2}) == 200
    master.signal(signal.SIGTERM)
    master.process.wait(TIMEOUT)
    elected.zookeeper.set(head, early)
    master.spawn()
    assert "set back" in refusal(master)

    assert (
        offerd("registry", "--from", tmp_path / "early.backup", "--to", elected.url, "--replace", "-y").returncode == 0
    )
    master.start()
    elected.expect_leader(master)
    assert master.query("GET_WEIGHTS")["weight_infos"] == [{"role": "early", "weight": 2}]


def test_a_mistyped_or_forgotten_zk_flag_is_refused(elected):
    master = elected.add_master()
    assert master.set_weights({"a": 2}) == 200
    master.signal(signal.SIGTERM)
    master.process.wait(TIMEOUT)
    master.flags["zk"] += "x"
    master.spawn()
    assert "--zk has changed" in refusal(master)
    del master.flags["zk"]
    master.spawn()
    assert "Give --zk again" in refusal(master)

    assert offerd("registry", "--from", elected.url, "--to", master.flags["work_dir"]).returncode == 0
    Daemon.start(master)
    assert master.query("GET_WEIGHTS")["weight_infos"] == [{"role": "a", "weight": 2}]


@pytest.mark.parametrize("failing", range(3))
def test_a_copy_that_missed_a_commit_catches_up_whole(tmp_path, monkeypatch, failing):
    copy, tables, write = LocalCopy(tmp_path), {"t": {}}, Database.write
    monkeypatch.setattr("offerd.store.zookeeper.local_copy.RETRY_SECONDS", 0)

    def write_or_fail(database, changes):
        if end == failing:
            raise StoreError("the disk is full")
        write(database, changes)

    monkeypatch.setattr(Database, "write", write_or_fail)
    for end in range(4):
        tables["t"] = {b"%d" % end: b"x"}
        changes = {("t", b"%d" % (end - 1)): None, ("t", b"%d" % end): b"x"}
        copy.update(Position("/p", 1, 0, end + 1), tables, Position("/p", 1, 0, end), changes)
        assert (copy.read() == tables) == (end != failing)
    copy.close()
