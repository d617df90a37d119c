import asyncio
import json
from unittest.mock import Mock

from offerd.net.server.event_streams import LARGE_EVENT_BYTES, RecordStream
from offerd.net.turn import Turn
from offerd.wire.codec import JSON
from offerd.wire.proto.scheduler_pb2 import Event

SMALL = Event(type=Event.ERROR, error={"message": "é"}).SerializeToString()
OFFER = {"id": {"value": "o"}, "framework_id": {"value": "f"}, "agent_id": {"value": "a"}, "hostname": "é" * 500}
LARGE = Event(type=Event.OFFERS, offers={"offers": [OFFER] * (LARGE_EVENT_BYTES // 500)}).SerializeToString()


def test_events_keep_their_order_around_a_large_one_and_the_stream_ends_after_them():
    events = [SMALL, LARGE, SMALL, LARGE, SMALL]

    async def written():
        turn, transports = Turn(asyncio.get_running_loop()), []
        for _ in range(2):
            transports.append(transport := Mock(is_closing=lambda: False, get_write_buffer_size=lambda: 0))
            (stream := RecordStream(turn, JSON, Event)).response(bool).begin(transport)
            for event in events:
                stream.send(event)
            stream.close()
            assert not transport.close.called
        async with asyncio.timeout(30):
            while not all(it.close.called for it in transports):
                await asyncio.sleep(0)
        return [b"".join(call.args[0] for call in it.write.call_args_list) for it in transports]

    for data in asyncio.run(written()):
        records = [json.loads(line) for line in data.splitlines() if line.startswith(b"{")]
        assert records[1:] == [json.loads(JSON.encode(Event.FromString(it))) for it in events]
        assert data.isascii()
        assert data.endswith(b"\r\n0\r\n\r\n")
