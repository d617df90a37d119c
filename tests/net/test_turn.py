"""When a turn's output leaves."""

import asyncio
import socket
import time
from contextlib import ExitStack, suppress

import pytest
import uvloop

from offerd.net.turn import BUSY_TURN_SECONDS, Outbox, Turn


class Peer:
    """An outbox, and the other end of its socket."""

    async def connect(self, turn, cleanup):
        near, self._far = socket.socketpair()
        transport, _ = await turn.loop.create_connection(asyncio.Protocol, sock=near)
        cleanup.callback(transport.abort)
        cleanup.enter_context(self._far)
        self.write = Outbox(turn, transport).write

    def heard(self):
        with suppress(BlockingIOError):
            return self._far.recv(100, socket.MSG_DONTWAIT)
        return b""

    async def next_heard(self):
        async with asyncio.timeout(10):
            while not (data := self.heard()):
                await asyncio.sleep(0)
        return data


async def what_may_wait_leaves_in_order_with_the_next_write(turn, peer, _):
    peer.write(b"last ", may_wait=True)
    for _ in range(3):
        time.sleep(2 * BUSY_TURN_SECONDS)
        await asyncio.sleep(0)
    assert peer.heard() == b""
    peer.write(b"next")
    await asyncio.sleep(0)
    assert peer.heard() == b"last next"


async def what_may_wait_leaves_once_the_loop_is_idle(turn, peer, _):
    peer.write(b"last", may_wait=True)
    assert await peer.next_heard() == b"last"


async def a_silenced_turn_sends_neither(turn, peer, other):
    peer.write(b"due")
    other.write(b"held", may_wait=True)
    turn.silence()
    await asyncio.sleep(0.02)
    assert (peer.heard(), other.heard()) == (b"", b"")


@pytest.mark.parametrize(
    "case",
    [
        what_may_wait_leaves_in_order_with_the_next_write,
        what_may_wait_leaves_once_the_loop_is_idle,
        a_silenced_turn_sends_neither,
    ],
)
def test_that(case):
    async def main():
        turn, peers = Turn(asyncio.get_running_loop()), (Peer(), Peer())
        with ExitStack() as cleanup:
            for peer in peers:
                await peer.connect(turn, cleanup)
            await case(turn, *peers)

    uvloop.run(main())
