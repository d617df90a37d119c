"""HTTP checks, against servers that answer as tasks really do."""

import asyncio
import ssl

import pytest
import trustme

from offerd.agent.probing import Endpoint
from offerd.runtime.probes import NetworkProber

ANSWERS = {
    b"/ok": b"HTTP/1.1 204 No Content\r\n\r\n",
    b"/very%20sick?a=b": b"HTTP/1.0 503 Busy\r\n\r\n",
    b"/script": b"HTTP/1.1 200 OK\nContent-Type: text/plain\n\nup\n",
    b"/endless": b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n",
    b"/bad-body": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nnot a chunk",
    b"/moved": b"HTTP/1.1 302 Found\r\nLocation: very sick?a=b\r\n\r\n",
    b"/nowhere": b"HTTP/1.1 302 Found\r\n\r\n",
    b"/circle": b"HTTP/1.1 307 Again\r\nLocation: /circle\r\n\r\n",
    b"/file": b"HTTP/1.1 301 Moved\r\nLocation: file:///ok\r\n\r\n",
    b"/wordy": b"HTTP/1.1 200 OK\r\n" + b"a:b\r\n" * 20_000,
    b"/continued": b"HTTP/1.1 100 Continue\r\n\r\n" * 4000,
    b"/other": b"SSH-2.0\r\n",
}


async def answer(reader, writer):
    writer.write(ANSWERS[(await reader.readuntil(b"\r\n\r\n")).split()[1]])
    try:
        await reader.read()
    finally:
        writer.close()


async def probe(path, scheme="http", tls=None):
    async with await asyncio.start_server(answer, "127.0.0.1", ssl=tls) as server:
        result = asyncio.get_running_loop().create_future()
        running = NetworkProber().probe(
            Endpoint(scheme, False, server.sockets[0].getsockname()[1], path), result.set_result
        )
        try:
            return await asyncio.wait_for(result, 20)
        finally:
            running.cancel()


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *{
            "ok": 204,
            "/very sick?a=b": 503,
            "/script": 200,
            "/endless": 200,
            "/bad-body": 200,
            "/moved": 503,
            "/nowhere": 302,
            "/circle": "10 redirects in a row",
            "/file": "a redirect to file:///ok, which is not HTTP",
            "/other": "its answer is not HTTP",
            "/wordy": "its headers are longer than 64 KB",
            "/continued": "its headers are longer than 64 KB",
        }.items()
    ],
)
def test_the_result_is_the_last_status(path, status):
    assert asyncio.run(probe(path)) == status


def test_any_certificate_will_do():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("elsewhere.example").configure_cert(tls)
    assert asyncio.run(probe("/ok", "https", tls)) == 204
