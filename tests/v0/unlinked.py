"""A v0 scheduler that behaves as Apache's driver does once it has no link to the master."""

import socket
import uuid

from harness import wire
from offerd.wire.framing import field
from offerd.wire.proto import internal_pb2

from .driver import Driver, Inbox

_ID_FIELDS = {"mesos.scheduler.Call": 1, "mesos.internal.FrameworkToExecutorMessage": 2}


class AnsweringInbox(Inbox):
    def deliver(self, name):
        actor = self.url.decode().split("/")[1]
        is_there = actor == self.driver.pid.partition("@")[0] or actor.startswith("crammd5")
        self.connection.sendall(b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % (202 if is_there else 404))
        if name == "FrameworkRegisteredMessage":
            given = internal_pb2.FrameworkRegisteredMessage.FromString(self.body).framework_id
            self.driver.whole_id = given.SerializeToString()
        if hasattr(internal_pb2, name):
            super().deliver(name)


class Unlinked(Driver):
    """Each message has a connection of its own, which is closed at once. The ID goes back with its unknown fields."""

    inbox, whole_id = AnsweringInbox, b""

    def __init__(self, cluster, **info):
        super().__init__(cluster, **info)
        self.pid = f"scheduler-{uuid.uuid4()}@{self.pid.partition('@')[2]}"

    def transmit(self, name, body, to=None, sender=None):
        if self.whole_id and name in _ID_FIELDS:
            body = field(_ID_FIELDS[name], self.whole_id) + body
        super().transmit(name, body, to, sender)

    def write(self, address, request):
        with socket.create_connection((wire.HOST, int(address.rpartition(":")[2]))) as connection:
            connection.sendall(request)
