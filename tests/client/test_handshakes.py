"""A client makes no more TLS handshakes than its calls need."""

import asyncio
import ssl

import trustme
from yarl import URL

from offerd.client.connection.config import ClientConfig
from offerd.client.connection.http import Http
from offerd.client.connection.login import Login


def test_a_call_that_comes_during_a_handshake_takes_the_connection_that_is_free_by_then():
    async def serve(reader, writer):
        writers.append(writer)
        while line := await reader.readline():
            if line == b"\r\n":
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        writer.close()

    async def run():
        login = Login(ClientConfig(ca=ca.cert_pem.bytes().decode()), "https")
        async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server, Http("master", login) as http:
            url = URL.build(scheme="https", host="127.0.0.1", port=server.sockets[0].getsockname()[1])
            await http.fetch(url)
            return await asyncio.gather(*(http.fetch(url) for _ in range(3)))

    ca, tls, writers = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    assert asyncio.run(run()) == [b"hi"] * 3
    assert len(writers) == 2


def test_a_handshake_whose_caller_is_cancelled_is_finished_and_serves_the_next_call():
    async def serve(reader, writer):
        greeted.append(writer)
        writer.transport.pause_reading()
        if len(greeted) == 1:
            first.cancel()
            await asyncio.wait([first])
        await writer.start_tls(tls)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        writer.close()

    async def run():
        nonlocal first
        login = Login(ClientConfig(ca=ca.cert_pem.bytes().decode()), "https")
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, Http("agent", login) as http:
            url = URL.build(scheme="https", host="127.0.0.1", port=server.sockets[0].getsockname()[1])
            await asyncio.wait([first := asyncio.create_task(http.fetch(url))])
            return await http.fetch(url)

    ca, tls, greeted, first = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), [], None
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    assert asyncio.run(run()) == b"hi"
    assert first.cancelled() and len(greeted) == 1
