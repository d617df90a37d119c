"""Callers: other users of this machine, principals, and libprocess peers that read their responses."""

import base64
import contextlib
import http.client
import json
import pwd
import socket
import subprocess
import sys

from harness import wire
from harness.waiting import TIMEOUT
from v0.driver import Driver

ADMIN, ALICE, MALLORY = ("admin", "admin-secret"), ("alice", "alice-secret"), ("mallory", "mallory-secret")
ANY, NONE = {"type": "ANY"}, {"type": "NONE"}

_SOCKET_MAKER = """
import os, socket, sys
channel = socket.socket(fileno=0)
os.setuid(int(sys.argv[1]))
while channel.recv(1):
    with socket.socket() as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""


def only(*values):
    return {"values": values}


class User:
    """A process under another user's ID makes the sockets, so the kernel knows them as that user's."""

    def __init__(self, name=None):
        self._process = None
        if name:
            self._channel, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-IS", "-c", _SOCKET_MAKER, str(pwd.getpwnam(name).pw_uid)]
                self._process = subprocess.Popen(command, stdin=theirs)

    def connect(self, port, source=wire.HOST, host=wire.HOST):
        if self._process:
            self._channel.send(b".")
            link = socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])
        else:
            link = socket.socket()
        link.settimeout(TIMEOUT)
        link.bind((source, 0))
        link.connect((host, port))
        return link

    def ask(self, daemon, method, path, body=b"", auth=None, source=wire.HOST, **headers):
        """The status of the response. `auth` is a principal and its secret, or a token."""
        headers = {"Content-Type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        if isinstance(auth, str):
            headers["Authorization"] = f"Bearer {auth}"
        elif auth:
            headers["Authorization"] = "Basic " + base64.b64encode(":".join(auth).encode()).decode()
        with contextlib.closing(http.client.HTTPConnection(wire.HOST, daemon.port)) as connection:
            connection.sock = self.connect(daemon.port, source)
            connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                return response.status

    def call(self, daemon, kind, auth=None, **fields):
        return self.ask(daemon, "POST", "/api/v1", {"type": kind, kind.lower(): fields}, auth)

    def tell(self, daemon, name, sender, body=b"", source=wire.HOST, actor=None):
        """One libprocess message, on a connection of its own."""
        actor = actor or ("master" if daemon.mode == "master" else "slave(1)")
        return self.ask(daemon, "POST", f"/{actor}/{name}", body, source=source, User_Agent=f"libprocess/{sender}")

    def close(self):
        if self._process:
            self._channel.close()
            self._process.wait()


class Peer(Driver):
    """A v0 driver that some user runs. `status` is that of its last message."""

    def __init__(self, cluster, user, **info):
        super().__init__(cluster, auto_acknowledge=False, **info)
        self._user = user

    def transmit(self, name, body, to=None, sender=None):
        address = (to or self.master).partition("@")[2]
        if address not in self._links:
            self._links[address] = self._user.connect(int(address.rpartition(":")[2]))
        super().transmit(name, body, to, sender)
        with http.client.HTTPResponse(self._links[address]) as response:
            response.begin()
            response.read()
        self.status = response.status
        return self.status
