"""A v0 scheduler. It has the v1 client's methods, and keeps each message that it gets under the message's name."""

import contextlib
import hmac
import itertools
import socket
import threading
from urllib.parse import unquote

import httptools
from google.protobuf import json_format

from harness import wire
from harness.cluster import USER
from harness.messages import decode, encode, ident
from harness.scheduler import Scheduler
from offerd.wire.proto import internal_pb2, v0_pb2
from offerd.wire.proto.scheduler_pb2 import Call

_numbers = itertools.count(1)


class Inbox:
    """One connection from a daemon."""

    def __init__(self, driver):
        self.driver, self.url, self.body, self.sender = driver, b"", b"", ""

    def read(self, connection):
        self.connection, parser = connection, httptools.HttpRequestParser(self)
        with contextlib.suppress(OSError):
            while data := connection.recv(1 << 16):
                parser.feed_data(data)

    def on_url(self, part):
        self.url += part

    def on_header(self, name, value):
        if name.lower() == b"libprocess-from":
            self.sender = value.decode()

    def on_body(self, part):
        self.body += part

    def on_message_complete(self):
        name = unquote(self.url.decode()).rpartition(".")[2]
        self.deliver(name)
        self.url = self.body = b""

    def deliver(self, name):
        message = getattr(internal_pb2, name).FromString(self.body)
        assert message.IsInitialized(), f"{name} lacks {message.FindInitializationErrors()}"
        fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
        self.driver.receive(name, fields | {"sender": self.sender})


class Driver(Scheduler):
    """Keywords are FrameworkInfo fields. Like most v0 frameworks it has no capabilities, unless it is given some."""

    status = None  # There is no HTTP response.
    inbox = Inbox

    def __init__(self, cluster, auto_acknowledge=True, **info):
        self.events, self._taken, self._offers, self.agent_pids = [], set(), {}, {}
        self.info, self.auto_acknowledge, self.auth = {"user": USER, "name": "v0", **info}, auto_acknowledge, None
        self.id = self.info.get("id", {}).get("value")
        self.master, self._executor_command = f"master@{cluster.master.address}", cluster.executor_command
        self._server = socket.create_server((wire.HOST, 0))
        self.pid = f"scheduler({next(_numbers)})@{wire.HOST}:{self._server.getsockname()[1]}"
        self._inbound, self._links, self._lock = [], {}, threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                self._inbound.append(self._server.accept()[0])
                threading.Thread(target=self.inbox(self).read, args=self._inbound[-1:], daemon=True).start()

    def receive(self, name, fields):
        if name in ("FrameworkRegisteredMessage", "FrameworkReregisteredMessage"):
            self.observe({"type": "SUBSCRIBED", "subscribed": fields})
        elif name == "ResourceOffersMessage":
            for offer, pid in zip(fields["offers"], fields["pids"], strict=True):
                self.agent_pids[offer["agent_id"]["value"]] = pid
            self.observe({"type": "OFFERS", "offers": fields})
        elif name == "RescindResourceOfferMessage":
            self.observe({"type": "RESCIND", "rescind": fields})
        elif name == "StatusUpdateMessage":
            event = {"type": "UPDATE", "update": fields["update"]}
            self.observe(event)
            self.events.append(event)
        elif name in ("AuthenticationCompletedMessage", "AuthenticationFailedMessage"):
            self.events.append({"type": "VERDICT", "verdict": {"passed": "Completed" in name}})
        self.events.append({"type": name, name.lower(): fields})

    def transmit(self, name, body, to=None, sender=None):
        """In chunks, and without reading the response, as libprocess does."""
        (actor, _, address), sender = (to or self.master).partition("@"), sender or self.pid
        head = (
            f"POST /{actor}/{name} HTTP/1.1\r\nUser-Agent: libprocess/{sender}\r\nLibprocess-From: {sender}\r\n"
            "Connection: Keep-Alive\r\nHost: \r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
        with self._lock:
            self.write(address, head.encode() + chunk + b"0\r\n\r\n")

    def write(self, address, request):
        if address not in self._links:
            self._links[address] = socket.create_connection((wire.HOST, int(address.rpartition(":")[2])))
        self._links[address].sendall(request)

    def send(self, name, to=None, sender=None, **fields):
        """Any message of mesos.internal."""
        message = json_format.ParseDict(fields, getattr(internal_pb2, name)())
        self.transmit(message.DESCRIPTOR.full_name, message.SerializeToString(), to, sender)

    def post(self, kind, **fields):
        call = wire.call_body(kind, fields) | ({"framework_id": ident(self.id)} if self.id else {})
        message = json_format.ParseDict(call, v0_pb2.Call() if kind == "SUBSCRIBE" else Call())
        self.transmit("mesos.scheduler.Call", message.SerializeToString())
        return 202

    def ask_to_subscribe(self, **fields):
        self.post("SUBSCRIBE", framework_info=self.info, **fields)

    def subscribe(self, **fields):
        self.ask_to_subscribe(**fields)
        self.take("FrameworkRegisteredMessage")
        return self

    def error(self):
        return self.take("FrameworkErrorMessage")["message"]

    def authenticate(self, principal, secret):
        """Return whether the master took the credential."""
        self.answer_challenge(self.ask_for_challenge(), principal, secret)
        return self.take("VERDICT")["passed"]

    def ask_for_challenge(self):
        helper = f"crammd5-authenticatee({next(_numbers)})@{self.pid.partition('@')[2]}"
        self.send("AuthenticateMessage", sender=helper, pid=self.pid)
        offer = self.take("AuthenticationMechanismsMessage")
        assert offer["mechanisms"] == ["CRAM-MD5"]
        self.send("AuthenticationStartMessage", offer["sender"], helper, mechanism="CRAM-MD5")
        return self.take("AuthenticationStepMessage") | {"helper": helper}

    def answer_challenge(self, step, principal, secret):
        digest = hmac.new(secret.encode(), decode(step["data"]), "md5").hexdigest()
        answer = encode(f"{principal} {digest}".encode())
        self.send("AuthenticationStepMessage", step["sender"], step["helper"], data=answer)

    def drop_inbound(self):
        """Break the daemons' links to it, and live on."""
        for link in [self._inbound.pop() for _ in range(len(self._inbound))]:  # Not one that is opened in answer.
            _end(link)

    def drop_outbound(self):
        with self._lock:
            while self._links:
                _end(self._links.popitem()[1])

    def close(self):
        _end(self._server)
        self.drop_inbound()
        self.drop_outbound()


def _end(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
