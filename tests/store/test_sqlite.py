import asyncio
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from offerd.store.group_commit import GroupedStore, StoreError
from offerd.store.sqlite import FORMAT_VERSION, Database


def run(path, work):
    async def main():
        with closing(Database(path)) as database:
            store = GroupedStore(database, pytest.fail)
            result = await work(store)
            await store.close()
        return result

    return asyncio.run(main())


async def load(store):
    return store.load("table")


def test_what_is_called_durable_can_be_read_by_another(tmp_path):
    path, seen = tmp_path / "store", []

    def read():
        with sqlite3.connect(path) as other:
            seen.append(other.execute("SELECT count(*) FROM records").fetchone()[0])

    async def write(store):
        for number in range(3):
            store.put("table", b"%d" % number, b"value")
            store.when_durable(read)
            await asyncio.sleep(0)

    run(path, write)
    assert len(seen) == 3
    assert all(count > number for number, count in enumerate(seen))


def test_the_last_write_of_a_key_stands(tmp_path):
    async def write(store):
        for key in (b"kept", b"deleted"):
            store.put("table", key, b"old")
        store.put("other", b"kept", b"elsewhere")
        await store.durable()
        store.delete("table", b"kept")
        store.put("table", b"kept", b"")
        store.delete("table", b"deleted")

    run(tmp_path / "store", write)
    assert run(tmp_path / "store", load) == {b"kept": b""}


def test_failed_write_is_reported_and_never_called_durable(tmp_path):
    async def main():
        failure, told = asyncio.get_running_loop().create_future(), []
        store = GroupedStore(Database(tmp_path / "store"), failure.set_result)
        with sqlite3.connect(tmp_path / "store") as other:
            other.execute("DROP TABLE records")
        store.put("table", b"key", b"value")
        store.when_durable(lambda: told.append(True))
        return str(await failure), told

    message, told = asyncio.run(main())
    assert "Cannot write" in message
    assert told == []


def test_newer_format_is_refused(tmp_path):
    with sqlite3.connect(tmp_path / "store") as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(StoreError, match="Upgrade offerd"):
        run(tmp_path / "store", load)


def test_damaged_file_is_refused_and_left_alone(tmp_path):
    (tmp_path / "store").write_bytes(b"rubbish" * 1000)
    with pytest.raises(StoreError, match="Cannot read"):
        run(tmp_path / "store", load)
    assert (tmp_path / "store").read_bytes() == b"rubbish" * 1000


def crashed_store(tmp_path):
    """The files as a killed daemon leaves them, with the last commits still in the log, and what they hold."""
    rows = {b"key %d" % number: b"value %d " % number * 20 for number in range(200)}
    (tmp_path / "live").mkdir()
    for keys in (list(rows)[:190], list(rows)[190:]):
        with closing(Database(tmp_path / "live/store")) as database:
            for key in keys:
                database.write({("table", key): rows[key]})
            shutil.copytree(tmp_path / "live", tmp_path / "crashed", dirs_exist_ok=True)
    (tmp_path / "crashed/store-shm").unlink()
    return tmp_path / "crashed", rows


@pytest.mark.parametrize("emptied", [["store-wal"], ["store", "store-wal"]])
def test_lost_commits_are_noticed(tmp_path, emptied):
    folder, _ = crashed_store(tmp_path)
    for name in emptied:
        (folder / name).write_bytes(b"")
    with pytest.raises(StoreError, match=r"of the 200 commits.* remove .*store-commits"):
        Database(folder / "store")
    (folder / "store-commits").unlink()
    Database(folder / "store").close()


def test_any_damaged_byte_is_harmless_or_refused(tmp_path):
    folder, rows = crashed_store(tmp_path)
    chance, refusals = random.Random(1), 0
    for number in range(150):
        copy = shutil.copytree(folder, tmp_path / str(number))
        file = copy / chance.choice(["store", "store-wal"])
        content = bytearray(file.read_bytes())
        content[chance.randrange(len(content))] ^= chance.randrange(1, 256)
        file.write_bytes(content)
        try:
            with closing(Database(copy / "store")) as database:
                assert database.load("table") == rows
        except StoreError:
            refusals += 1
    assert refusals > 50


def test_an_abandoned_store_calls_nothing_back(tmp_path):
    async def main():
        store, told = GroupedStore(Database(tmp_path / "store"), pytest.fail), []
        store.put("table", b"key", b"value")
        store.when_durable(lambda: told.append("before"))
        await asyncio.sleep(0)
        store.abandon()
        store.when_durable(lambda: told.append("after"))
        await asyncio.sleep(0.1)
        return told

    assert asyncio.run(main()) == []
