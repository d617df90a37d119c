"""The registry in ZooKeeper."""

import asyncio
import json
import random

import pytest

from harness.waiting import eventually
from offerd.model.errors import InvalidError
from offerd.store.group_commit import StoreError
from offerd.store.zookeeper import journal as module
from offerd.store.zookeeper.address import ZkAddress, parse_zk, without_credentials
from offerd.store.zookeeper.journal import FORMAT_VERSION, ZkJournal
from offerd.store.zookeeper.local_copy import REGISTRY
from offerd.store.zookeeper.session import SessionError, ZkSession


@pytest.fixture
def connect(zookeeper, path):
    """Makes a journal in a session of its own."""
    sessions = []

    async def connect(port=zookeeper.port, **options):
        sessions.append(await ZkSession(ZkAddress(f"127.0.0.1:{port}", path)).__aenter__())
        await sessions[-1].prepare(REGISTRY)
        return ZkJournal(sessions[-1], **options)

    with asyncio.Runner() as runner:
        yield lambda **options: runner.run(connect(**options))
        for session in sessions:
            runner.run(session.__aexit__(None, None, None))


@pytest.fixture
def head(path):
    return f"{path}/log_replicas/offerd/registry"


def writer(connect, **options):
    journal = connect(**options)
    journal.take_over()
    return journal


def test_random_commits_are_read_back_across_snapshots_and_writers(connect, zookeeper, head, monkeypatch):
    monkeypatch.setattr(module, "MAX_COMMITS", 7)
    monkeypatch.setattr(module, "PIECE_BYTES", 300)
    chance, expected = random.Random(1), {}
    for _ in range(3):
        journal = writer(connect)
        for _ in range(15):
            keys = [chance.randbytes(1) for _ in range(chance.randrange(1, 9))]
            changes = {key: chance.choice([None, b"", chance.randbytes(100)]) for key in keys}
            journal.write({("table", key): value for key, value in changes.items()})
            expected = {key: value for key, value in (expected | changes).items() if value is not None}
    assert list(writer(connect).load("table").items()) == sorted(expected.items())
    live = json.loads(zookeeper.get(head)[0])
    assert live["first"] > 0
    assert sorted(map(int, zookeeper.get_children(head))) == list(range(live["first"], live["end"]))


def test_it_holds_50000_agents_and_a_record_larger_than_a_node(connect):
    chance = random.Random(2)
    agents = {b"agent-%d" % number: chance.randbytes(60) * 5 for number in range(50_000)}
    schedule = chance.randbytes(3 << 20)
    writer(connect).write({("agents", key): value for key, value in agents.items()} | {("schedule", b""): schedule})
    assert connect().read() == {"agents": agents, "schedule": {b"": schedule}}


def test_a_commit_that_breaks_off_leaves_nothing(connect, zookeeper, head, monkeypatch):
    monkeypatch.setattr(module, "PIECE_BYTES", 100)
    journal = writer(connect)
    journal.write({("table", b"first"): b"1"})
    zookeeper.create(f"{head}/5")  # In the way of the fifth piece.
    with pytest.raises(SessionError):
        journal.write({("table", b"first"): None, ("table", b"large"): random.Random(3).randbytes(1000)})
    assert "4" in zookeeper.get_children(head)
    assert writer(connect).load("table") == {b"first": b"1"}
    assert zookeeper.get_children(head) == ["0"]


def test_a_new_writer_shuts_out_the_old(connect):
    old, new = writer(connect), writer(connect)
    with pytest.raises(SessionError, match="Another writer"):
        old.write({("table", b"key"): b"stale"})
    new.write({("table", b"other"): b"fresh"})
    assert connect().read() == {"table": {b"other": b"fresh"}}


def test_a_leader_whose_node_has_gone_stores_nothing(connect, zookeeper, path):
    node = zookeeper.create(f"{path}/json.info_", sequence=True, makepath=True)
    journal = writer(connect, node=node)
    zookeeper.delete(node)
    with pytest.raises(SessionError):
        journal.write({("table", b"key"): b"stale"})
    assert connect().read() == {}


def test_a_commit_whose_answer_is_lost_counts_once(connect, zookeeper, relay, head):
    journal = writer(connect, port=relay.port)

    def cut_once_stored():
        eventually(lambda: zookeeper.get_children(head))
        relay.cut()

    relay.down.clear()
    cutting = zookeeper.handler.spawn(cut_once_stored)
    journal.write({("table", b"a"): b"1"})
    cutting.join()
    journal.write({("table", b"b"): b"2"})
    assert sorted(zookeeper.get_children(head)) == ["0", "1"]
    assert connect().read() == {"table": {b"a": b"1", b"b": b"2"}}


@pytest.mark.parametrize(("node", "data"), [("/0", None), ("/0", b"rubbish"), ("/1", b""), ("", b"{"), ("", b"")])
def test_damage_is_refused_and_can_be_overwritten(connect, zookeeper, head, node, data):
    journal = writer(connect)
    for key in (b"a", b"b"):
        journal.write({("table", key): b"value"})
    if data is None:
        zookeeper.delete(head + node)
    else:
        zookeeper.set(head + node, data)
    for attempt in (journal.read, journal.take_over):
        with pytest.raises(StoreError, match="Restore it from a backup"):
            attempt()
    journal.take_over(discard=True)
    journal.replace({"table": {b"c": b"restored"}})
    assert connect().read() == {"table": {b"c": b"restored"}}


def test_a_newer_format_is_refused_and_left_alone(connect, zookeeper, head):
    journal, newer = connect(), json.dumps({"format": FORMAT_VERSION + 1, "first": "elsewhere"}).encode()
    zookeeper.set(head, newer)
    with pytest.raises(StoreError, match="Upgrade offerd"):
        journal.take_over(discard=True)
    assert zookeeper.get(head)[0] == newer


def test_urls():
    address = parse_zk(" ZK://me:p@ss/word@a:1, b.example,[::1]:2//mesos/prod/\r\n")
    assert address == ZkAddress("a:1,b.example,[::1]:2", "/mesos/prod", "me:p@ss/word")
    assert "word" not in f"{address} {address!r}"


@pytest.mark.parametrize("rest", ["a:1", "a:1/", "/mesos", "a:port/mesos", "a:70000/mesos", "a,,b/mesos", "a/../b"])
def test_bad_urls_are_refused_without_their_password(rest):
    with pytest.raises(InvalidError, match="ZooKeeper URL") as refusal:
        parse_zk(f"zk://me:hunter2@{rest}")
    assert "hunter2" not in str(refusal.value) + without_credentials(f"zk://me:hunter2@{rest}")
