"""The client's HTTP, against a server that says exactly these bytes."""

import asyncio

import pytest
from yarl import URL

from offerd import Operator
from offerd.client.connection.http import Http
from offerd.client.containers import stream_logs
from offerd.model.errors import InvalidError, UnavailableError, UnsupportedError
from offerd.wire import recordio
from offerd.wire.proto.agent_pb2 import ProcessIO

OK = b"HTTP/1.1 200 OK\r\n"


def fetch(answer, times=1, closes=True):
    """The bodies, and how many connections they took."""

    async def serve(reader, writer):
        writers.append(writer)
        while not writer.is_closing() and (line := await reader.readline()):
            if line == b"\r\n":
                writer.write(answer)
                if closes:
                    writer.close()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Http("master") as http:
            url = URL.build(scheme="http", host="127.0.0.1", port=server.sockets[0].getsockname()[1])
            try:
                return [await http.fetch(url) for _ in range(times)], len(writers)
            finally:
                for writer in writers:
                    writer.close()

    writers = []
    return asyncio.run(run())


@pytest.mark.parametrize(
    ("answer", "closes"),
    [
        (OK + b"Content-Length: 2\r\n\r\nhi", False),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n", False),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"Content-Length: 2\r\n\r\nhi", False),
        (OK + b"Connection: close\r\nContent-Length: 2\r\n\r\nhi", True),
        (b"HTTP/1.0 200 OK\r\n\r\nhi", True),
    ],
)
def test_every_framing_is_read_and_a_connection_is_kept_if_it_may_be(answer, closes):
    assert fetch(answer, 3, closes) == ([b"hi"] * 3, 3 if closes else 1)


@pytest.mark.parametrize("turns", range(6))
def test_a_reader_of_output_can_be_cancelled_just_as_output_arrives(turns):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK + b"\r\n" + record)
        await has_read.wait()
        writer.write(record)
        for _ in range(turns):
            await asyncio.sleep(0)
        readers[0].cancel()
        writer.close()

    async def read(http, port):
        async for _ in stream_logs(http, f"http://127.0.0.1:{port}", "sandbox", follow=True):
            has_read.set()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Http("agent") as http:
            readers.append(asyncio.create_task(read(http, server.sockets[0].getsockname()[1])))
            await asyncio.wait(readers)

    output = ProcessIO(type=ProcessIO.DATA, data={"type": ProcessIO.Data.STDOUT, "data": b"y"})
    record, has_read, readers = recordio.encode(output.SerializeToString()), asyncio.Event(), []
    asyncio.run(run())
    assert readers[0].cancelled()


def test_a_connection_that_is_not_used_again_is_closed(monkeypatch):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK + b"Content-Length: 0\r\n\r\n")
        await reader.read()
        writer.close()
        was_closed.set()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Http("master") as http:
            await http.fetch(URL.build(scheme="http", host="127.0.0.1", port=server.sockets[0].getsockname()[1]))
            await asyncio.wait_for(was_closed.wait(), 30)

    monkeypatch.setattr("offerd.client.connection.http.IDLE_SECONDS", 0.01)
    was_closed = asyncio.Event()
    asyncio.run(run())


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (b"", UnavailableError, "was lost"),
        (OK + b"Content-Length: 5\r\n\r\nhi", UnavailableError, "was lost"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n", UnavailableError, "was lost"),
        (b"SSH-2.0-OpenSSH\r\n", UnavailableError, "not HTTP"),
        (OK + b"A: " + b"b" * (2 << 20), UnavailableError, "not HTTP"),
        (b"HTTP/1.1 307 Go\r\nLocation: /\r\nConnection: close\r\n\r\n", UnavailableError, "in a circle"),
        (b"HTTP/1.0 400 No\r\nContent-Type: text/html\r\n\r\n<html>", InvalidError, "a web page"),
        (b"HTTP/1.0 400 No\r\n\r\nThis port speaks TLS: use https://", InvalidError, "config.toml"),
    ],
    ids=range(8),
)
def test_a_broken_answer_is_never_taken_for_a_whole_one(answer, error, words):
    with pytest.raises(error, match=words):
        fetch(answer)


@pytest.mark.parametrize(
    ("answer", "left"),
    [
        (b"HTTP/1.1 202 A\r\nContent-Length: 0\r\n\r\n" * 3, []),
        (OK + b"Content-Length: 0\r\n\r\nHTTP/1.1 503 B\r\nContent-Length: 2\r\n\r\nno" + OK + b"\r\n", [b"b", b"c"]),
        (OK + b"Connection: close\r\nContent-Length: 0\r\n\r\n", [b"b", b"c"]),
        (b"nonsense", [b"a", b"b", b"c"]),
    ],
)
def test_a_pipeline_returns_what_was_refused_or_not_answered(answer, left):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\nc")
        writer.write(answer)
        writer.close()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Http("master") as http:
            url = URL.build(scheme="http", host="127.0.0.1", port=server.sockets[0].getsockname()[1])
            return await http.pipeline(url, [b"a", b"b", b"c"], {})

    assert asyncio.run(run()) == left


def test_what_an_older_master_would_drop_in_silence_is_refused():
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b'HTTP/1.0 200 OK\r\n\r\n{"offerd_version": "0.1.0"}')
        writer.close()

    async def run():
        async with (
            await asyncio.start_server(serve, "127.0.0.1", 0) as server,
            Operator(f"127.0.0.1:{server.sockets[0].getsockname()[1]}") as operator,
        ):
            await operator.require_kill()
            with pytest.raises(UnsupportedError, match=r"is offerd 0\.1\.0, .* has no maximum run times"):
                await operator.update_quota("web", max_run_time=60)

    asyncio.run(run())
