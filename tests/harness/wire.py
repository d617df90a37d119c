"""JSON over HTTP on loopback: plain requests and RecordIO event streams."""

import base64
import contextlib
import http.client
import json
import socket
import threading
from dataclasses import dataclass

from .waiting import TIMEOUT, eventually

HOST = "127.0.0.1"
BROKEN = (OSError, http.client.HTTPException)


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert self.status == 200, f"HTTP {self.status}: {self.body[:300]!r}"
        return json.loads(self.body)


def send(port, method, path, body, headers, auth, host=HOST):
    """Send `body` as JSON, or as it is if it is bytes. A header set to None is left out."""
    headers = {"Accept": "application/json", **(headers or {})}
    if body is not None:
        headers.setdefault("Content-Type", "application/json")
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
    if auth:
        headers["Authorization"] = "Basic " + base64.b64encode(":".join(auth).encode()).decode()
    connection = http.client.HTTPConnection(host, port, timeout=TIMEOUT)
    connection.request(method, path, body, {k: v for k, v in headers.items() if v is not None})
    return connection


def request(port, method, path, body=None, headers=None, auth=None, host=HOST):
    with contextlib.closing(send(port, method, path, body, headers, auth, host)) as connection:
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())


def call_body(kind, fields):
    """`{"type": "KILL", "kill": {...}}`, the shape of every v1 call."""
    return {"type": kind, **({kind.lower(): fields} if fields else {})}


class Stream:
    """A subscription. A thread reads its events, and `take` hands each one out once."""

    def __init__(self, port, path, body, auth=None):
        self.events = []
        self.ended = False
        self._taken = set()
        self._connection = send(port, "POST", path, body, None, auth)
        self._socket = self._connection.sock
        self._response = self._connection.getresponse()
        self.status, self.headers = self._response.status, self._response.headers
        self._socket.settimeout(None)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            with contextlib.suppress(*BROKEN):
                while self.status == 200 and (length := self._response.readline()):
                    event = json.loads(self._response.read(int(length)))
                    self.observe(event)
                    self.events.append(event)
        finally:
            self.ended = True

    def observe(self, event):
        """Runs on the reading thread, before the event can be taken."""

    def seen(self, kind):
        """The payloads of all events of this type so far, taken or not."""
        return [event.get(kind.lower(), {}) for event in self.events if event["type"] == kind]

    def take(self, kind, where=lambda payload: True, timeout=TIMEOUT):
        """Wait for the earliest event of this type that is not yet taken, and return its payload."""

        def find():
            for index, event in enumerate(self.events):
                payload = event.get(kind.lower(), {})
                if index not in self._taken and event["type"] == kind and where(payload):
                    self._taken.add(index)
                    return [payload]
            return None

        def explain():
            latest = "\n".join(json.dumps(event)[:500] for event in self.events[-6:])
            return f"no matching {kind} (HTTP {self.status}); the latest events were\n{latest}"

        return eventually(find, timeout, explain)[0]

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join(TIMEOUT)
        self._response.close()
        self._connection.close()
