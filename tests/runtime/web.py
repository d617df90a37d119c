"""A web server on loopback for the fetcher, with paths that misbehave."""

import contextlib
import http.server
import threading
from collections import Counter
from urllib.parse import unquote, urlsplit


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.hits[path] += 1
        if path == "/moved":
            return self.answer(302, b"", Location="/file")
        if path == "/private" and self.headers["Authorization"] != "Basic bWU6cEBzcw==":
            return self.answer(401, b"")
        if path == "/gate":
            return server.gate.wait() and self.answer(200, b"")
        if path in server.streams:
            return self.stream(server.streams[path]())
        if path in ("/hang", "/cut"):
            self.answer(200, b"half", length=100)
            return path == "/hang" and server.closing.wait()
        return self.answer(200, server.files[path]) if path in server.files else self.answer(404, b"")

    def answer(self, status, body, length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def stream(self, chunks):
        with contextlib.suppress(OSError):
            for chunk in chunks:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.files = {"/file": b"content\n", "/private": b"secret\n"}
        server.hits, server.closing = Counter(), threading.Event()
        server.streams, server.gate = {}, threading.Event()  # A stream yields a whole response, with its head.
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.gate.set()
            server.shutdown()
