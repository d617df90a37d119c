"""Which refusals the clients outlast, against masters that are scripted."""

import asyncio
import contextlib

import pytest
from aiohttp import web

import offerd
from offerd.client.scheduler import subscription
from offerd.wire import recordio
from offerd.wire.proto import master_pb2
from offerd.wire.proto.scheduler_pb2 import Call, Event

from .support import first, in_loop, serving, until


@contextlib.asynccontextmanager
async def refusing_master(at_once=1):
    """A scripted master, which answers calls only once it has a given number. Gives its address and streams."""
    streams, calls, over = [], asyncio.Barrier(at_once), asyncio.Event()

    async def answer(request):
        if request.path == "/version":
            return web.json_response({})
        if (kind := Call.FromString(await request.read()).type) == Call.TEARDOWN:
            return web.Response(status=202)
        if kind != Call.SUBSCRIBE:
            await calls.wait()
            return web.Response(status=403, text="Framework is not subscribed")
        await (stream := web.StreamResponse()).prepare(request)
        subscribed = Event(type=Event.SUBSCRIBED, subscribed={"framework_id": {"value": "f"}})
        await stream.write(recordio.encode(subscribed.SerializeToString()))
        streams.append(stream)
        await over.wait()
        return stream

    async with serving(answer) as address:
        yield address, streams
        over.set()


def send(scheduler, *kinds):
    for kind in kinds:
        scheduler.send_raw(Call(type=kind))


@in_loop
async def test_a_call_that_is_refused_again_on_a_new_stream_is_an_error():
    async with refusing_master() as (address, streams), offerd.Scheduler(address) as scheduler:
        send(scheduler, Call.KILL)
        await until(lambda: len(streams) == 2 and scheduler.connected)
        send(scheduler, Call.KILL)
        with pytest.raises(offerd.ForbiddenError, match="not subscribed"):
            await first(scheduler.events(), bool)


@in_loop
async def test_calls_that_are_refused_together_count_once():
    async with refusing_master(at_once=4) as (address, streams), offerd.Scheduler(address) as scheduler:
        send(scheduler, Call.ACKNOWLEDGE, Call.ACKNOWLEDGE, Call.KILL, Call.KILL)
        await until(lambda: len(streams) == 2 and scheduler.connected)
        send(scheduler, *[Call.KILL] * 3)  # This raises if the scheduler had failed.


@in_loop
async def test_a_refusal_of_long_ago_does_not_count(monkeypatch):
    monkeypatch.setattr(subscription, "REFUSAL_MEMORY_SECONDS", 0)
    async with refusing_master() as (address, streams), offerd.Scheduler(address) as scheduler:
        for count in (2, 3):
            send(scheduler, Call.KILL)
            await until(lambda count=count: len(streams) == count and scheduler.connected)


@in_loop
async def test_events_outlast_a_master_that_has_no_routes_yet():
    subscribed = master_pb2.Event(type=master_pb2.Event.SUBSCRIBED).SerializeToString()
    statuses = [200, 404, 200]

    async def answer(request):
        return web.Response(status=statuses.pop(0), body=recordio.encode(subscribed))

    async with serving(answer) as address, offerd.Operator(address) as operator:
        async with contextlib.aclosing(operator.events()) as events:
            assert [(await anext(events)).agents for _ in range(2)] == [[], []]
        assert statuses == []
