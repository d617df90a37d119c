"""Running coroutines side by side."""

import asyncio
import gc
import weakref

import pytest

from offerd.client.racing import CALLS_AT_ONCE, map_concurrently, race


class LostError(Exception):
    pass


def test_a_race_that_raises_leaves_no_cycle():
    async def fail():
        raise LostError

    async def run():
        try:
            await race(fail(), asyncio.Event().wait())
        except LostError as error:
            return weakref.ref(error)

    gc.disable()
    try:
        assert asyncio.run(run())() is None
    finally:
        gc.enable()


def test_results_keep_their_order_and_the_earliest_error_ends_the_calls():
    async def call(number):
        begun.append(number)
        for _ in range(20 - number % 20):
            await asyncio.sleep(0)
        if number in failing:
            raise LostError(number)
        return -number

    begun, failing = [], ()
    assert asyncio.run(map_concurrently(call, range(100))) == [-it for it in range(100)]
    begun, failing = [], (3, CALLS_AT_ONCE - 1)
    with pytest.raises(LostError, match=r"^3$"):
        asyncio.run(map_concurrently(call, range(100)))
    assert begun == list(range(CALLS_AT_ONCE))
