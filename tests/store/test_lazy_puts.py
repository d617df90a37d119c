import asyncio
from unittest.mock import Mock

from offerd.store.group_commit import GroupedStore


def test_a_lazy_value_is_made_once_and_committed_with_the_writes_around_it():
    medium, makers = Mock(), [Mock(return_value=b"%d" % number) for number in range(3)]

    async def write():
        store, done = GroupedStore(medium, Mock()), asyncio.Event()
        for make in makers:
            store.put_lazily("table", b"large", make)
            store.put("table", b"small", b"value")
        store.when_durable(done.set)
        await done.wait()

    asyncio.run(write())
    medium.write.assert_called_once_with({("table", b"large"): b"2", ("table", b"small"): b"value"})
    assert [it.call_count for it in makers] == [0, 0, 1]
