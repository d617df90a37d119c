import asyncio
from pathlib import Path

import uvloop


def test_a_ping_is_answered_only_on_an_open_link(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    from load.agents import AgentPool, MessageReceiver, request

    async def answers():
        pool, connections = AgentPool(seed=1, faults=[]), asyncio.Queue()
        async with await asyncio.start_server(lambda *ends: connections.put_nowait(ends), "127.0.0.1", 0) as master:
            await pool.create(1)
            await pool.connect(master.sockets[0].getsockname()[1])
            reader, writer = await connections.get()
            ping = request("observer@127.0.0.1:1", "mesos.internal.PingSlaveMessage", b"", actor="slave(0)")
            MessageReceiver(pool.agents).data_received(ping)
            pool.links[0].out.close()
            written = await reader.read()
            MessageReceiver(pool.agents).data_received(ping)
            writer.close()
            pool.close()
        return written.count(b"PongSlaveMessage")

    assert uvloop.run(answers()) == 1
