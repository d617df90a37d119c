import asyncio
import gc
from unittest.mock import Mock

import pytest

from offerd.daemons.master import long_calls
from offerd.daemons.master.long_calls import LongCalls
from offerd.master.backlog import Backlog
from offerd.model.errors import InvalidError, UnavailableError
from offerd.simulator.clock import Process, Timeline
from offerd.wire.steps import PAUSE


def refused():
    yield PAUSE
    raise InvalidError("refused")


def test_a_refusal_that_nobody_waits_for_is_not_taken_for_a_bug():
    async def hang_up():
        asyncio.get_running_loop().set_exception_handler(handler := Mock())
        LongCalls(Backlog(clock := Process(Timeline()))).submit("caller", refused())
        clock.timeline.settle()
        gc.collect()
        return handler

    assert not asyncio.run(hang_up()).called


def test_only_the_caller_whose_calls_have_piled_up_is_refused(monkeypatch):
    monkeypatch.setattr(long_calls, "MAX_WAITING_BYTES", 100_000)

    async def pile_up():
        calls = LongCalls(Backlog(clock := Process(Timeline())))
        first = calls.submit("greedy", refused(), 200_000)
        with pytest.raises(UnavailableError):
            calls.submit("greedy", refused(), 1)
        calls.submit("other", refused(), 50_000)
        clock.timeline.settle()
        with pytest.raises(InvalidError):
            await first
        assert not calls.waiting_bytes

    asyncio.run(pile_up())
