"""The agent's store on a disk that is kept full."""

import contextlib
import random
import sqlite3

import pytest

from offerd.store import padded
from offerd.store.group_commit import StoreError
from offerd.store.padded import PaddedDatabase
from offerd.store.sqlite import Database
from runtime.disks import fill, tmpfs


def test_commits_and_restarts_need_no_free_byte_or_inode(tmp_path, monkeypatch):
    monkeypatch.setattr(padded, "RETRY_SECONDS", 0)
    chance, expected = random.Random(1), {}
    with tmpfs(tmp_path / "disk", "size=8m,nr_inodes=20") as disk:
        database = PaddedDatabase(disk / "db", list)
        for _ in range(3):
            for _ in range(200):
                fill(disk, inodes=True)
                key = bytes([chance.randrange(40)])
                expected[key] = chance.randbytes(1000)
                database.write({("t", key): expected[key]})
            database.close()
            fill(disk, inodes=True)
            database = PaddedDatabase(disk / "db", list)
            assert database.load("t") == expected
        with pytest.raises(StoreError, match="disk is full"):
            database.write({("t", b"large"): bytes(1 << 20)})
        assert database.load("t") == expected
        database.close()


def test_write_that_outgrows_the_padding_asks_for_room(tmp_path, monkeypatch):
    monkeypatch.setattr(padded, "RETRY_SECONDS", 0)
    with tmpfs(tmp_path / "disk", "size=8m") as disk:
        database = PaddedDatabase(disk / "db", (disk / "filler").unlink)
        fill(disk)
        database.write({("t", b"large"): bytes(1 << 20)})
        assert database.load("t") == {b"large": bytes(1 << 20)}
        database.close()


def test_log_that_was_set_aside_is_never_replayed_or_taken_from_a_reader(tmp_path):
    for value, opened in enumerate([lambda it: PaddedDatabase(it, list), Database]):
        database = opened(tmp_path / "db")
        database.write({("t", b"key"): bytes([value])})
        database.close()
    database = PaddedDatabase(tmp_path / "db", list)
    assert database.load("t") == {b"key": b"\1"}
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as reader:
        reader.execute("SELECT * FROM records").fetchall()
        database.close()
        assert not (tmp_path / "db-spare").exists()


def test_log_keeps_about_the_size_that_the_padding_gave_it(tmp_path):
    with tmpfs(tmp_path / "disk", "size=8m") as disk, contextlib.closing(PaddedDatabase(disk / "db", list)) as database:
        size = (disk / "db-wal").stat().st_size
        for number in range(100):
            database.write({("t", b"key"): bytes([number]) * 1000})
        assert (disk / "db-wal").stat().st_size < 1.2 * size
