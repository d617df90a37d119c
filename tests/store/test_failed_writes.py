"""Each system call that writes a store or a backup fails in turn. Nothing acknowledged is lost or half there."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from offerd.store.backup import read_backup, write_backup
from offerd.store.sqlite import FORMAT_VERSION, Database

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs: apt-get install strace")

# One traced process forks a child for each attempt, and strace counts each child's calls anew. So child N first makes
# enough harmless calls that the one which fails is its Nth real one.
PROGRAM = """
import os, sys
from pathlib import Path
from offerd.store.backup import write_backup
from offerd.store.group_commit import StoreError
from offerd.store.sqlite import Database

def store(folder, done):
    database = Database(folder / "store")
    for number in (1, 2):
        database.write({(table, b"key"): b"%d" % number * 3000 for table in "ab"})
        done.append(number)
    database.close()

def backup(folder, done):
    write_backup(folder / "x.backup", {"new": {b"key": os.urandom(20_000)}})
    done.append(1)

top, work, calls, failing = Path(sys.argv[1]), globals()[sys.argv[2]], sys.argv[3], int(sys.argv[4])
spare = os.open(top, os.O_TMPFILE | os.O_WRONLY)
harmless = {
    "pwrite64": lambda: os.pwrite(spare, b"", 0),
    "write": lambda: os.write(spare, b""),
    "fsync": lambda: os.fsync(spare),
    "fdatasync": lambda: os.fdatasync(spare),
}
for folder in top.iterdir():
    if not os.fork():
        for call in calls.split(",") * (failing - int(folder.name)):
            harmless[call]()
        done = [0]
        try:
            work(folder, done)
        except StoreError:
            os._exit(10 + done[-1])
        os._exit(20 + done[-1])
    print(folder.name, os.waitstatus_to_exitcode(os.wait()[1]))
"""
SYNCS = "fdatasync,fsync"  # SQLite uses one of the two, and which depends on how it was built.
ATTEMPTS = {"pwrite64": 60, SYNCS: 14, "fsync": 3, "write": 3}
PARENT_CALLS = 20  # The parent makes fewer than this, so none of its own fails.


def outcomes(top, work, call, error, prepare=lambda folder: None):
    """Return each attempt's folder, whether it was told of a failure, and how many commits were acknowledged."""
    for number in range(1, ATTEMPTS[call] + 1):
        (top / str(number)).mkdir()
        prepare(top / str(number))
    failing = ATTEMPTS[call] + PARENT_CALLS
    strace = ["strace", "-f", "-o/dev/null", f"-etrace={call}", f"-einject={call}:error={error}:when={failing}+"]
    command = [*strace, sys.executable, "-B", "-c", PROGRAM, top, work, call, str(failing)]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    codes = {name: int(code) for name, code in map(str.split, ended.stdout.splitlines())}
    assert all(code >= 10 for code in codes.values()), ended.stderr
    assert codes["1"] < 20 <= codes[str(ATTEMPTS[call])]  # So the attempts span every call that is made.
    return [(top / name, code < 20, code % 10) for name, code in codes.items()]


@pytest.mark.parametrize("call", ["pwrite64", SYNCS])
@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
def test_a_store_has_whole_commits_and_all_that_it_acknowledged(tmp_path, call, error):
    for folder, has_failed, acknowledged in outcomes(tmp_path, "store", call, error):
        with closing(Database(folder / "store")) as database:
            wholes = [{table: {b"key": b"%d" % n * 3000} for table in "ab"} if n else {} for n in range(4)]
            assert database.load_all() in wholes[acknowledged : acknowledged + 1 + has_failed]
            database.write({("c", b"key"): b"later"})


@pytest.mark.parametrize("call", ["write", "fsync"])
@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
def test_a_backup_is_the_old_one_or_the_new_one(tmp_path, call, error):
    def prepare(folder):
        write_backup(folder / "x.backup", {"old": {b"key": b"value"}})

    for folder, has_failed, _ in outcomes(tmp_path, "backup", call, error, prepare):
        assert list(read_backup(folder / "x.backup")) in ([["new"], ["old"]] if has_failed else [["new"]])
        assert [it.name for it in folder.iterdir()] == ["x.backup"]


def test_an_earlier_version_is_raised_by_the_first_commit_and_not_by_a_reader(tmp_path):
    with closing(Database(tmp_path / "store")) as database:
        database.write({("a", b"key"): b"value"})
    with closing(sqlite3.connect(tmp_path / "store")) as raw:
        raw.execute("PRAGMA user_version = 1")
        with closing(Database(tmp_path / "store")) as database:
            assert database.load_all() == {"a": {b"key": b"value"}}
            assert raw.execute("PRAGMA user_version").fetchone() == (1,)
            database.write({})
            assert raw.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)
