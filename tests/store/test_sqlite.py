import asyncio
import sqlite3

import pytest

from offerd.store.sqlite import FORMAT_VERSION, SqliteStore, StoreError


def run(path, work):
    async def main():
        store = SqliteStore(path, pytest.fail)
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
        store = SqliteStore(tmp_path / "store", failure.set_result)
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
