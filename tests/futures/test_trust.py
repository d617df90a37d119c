"""A worker's program and the client's channel, on loopback, with strangers at either end."""

import asyncio
import hashlib
import json
import os
import pickle
import socket
import ssl
import subprocess

import pytest

from harness.waiting import TIMEOUT, eventually
from offerd.client.futures.calls import write_call
from offerd.client.futures.channel import Channel, ClientIdentity
from offerd.client.futures.program import SHELL, Program
from offerd.client.futures.remote import ANNOUNCEMENT, HEADER, VALUE
from offerd.client.jobs.command import Command
from offerd.client.jobs.placement import Agent
from offerd.client.jobs.task import Slot


def slot_at(host, port=0):
    return Slot(0, Agent("id", host, {}, f"http://{host}:5051"), (port,))


@pytest.fixture
def worker(tmp_path):
    """The worker's port is taken, so it finds another."""
    program = Program(None, Command([SHELL]))
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        command = program.command(slot_at("127.0.0.1", squatter.getsockname()[1]))
        with subprocess.Popen(command.argv, env=command.environment, cwd=tmp_path) as process:
            try:
                eventually((tmp_path / ANNOUNCEMENT).exists)
                yield program, *json.loads((tmp_path / ANNOUNCEMENT).read_text())
            finally:
                process.terminate()


def test_a_worker_serves_only_its_client(worker, tmp_path):
    program, port, token_hash, _ = worker
    call, _ = write_call(None, os.mkdir, ["intruded"], {})

    async def run():
        with pytest.raises(OSError):
            await Channel.open("127.0.0.1", port, token_hash, ClientIdentity())
        channel = await Channel.open("127.0.0.1", port, token_hash, program.identity)
        channel.send(program.greeting(slot_at("127.0.0.1")))
        kind, answer = await channel.ask(write_call(None, abs, [-3], {})[0])
        assert (kind, pickle.loads(answer)) == (VALUE, 3)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        channel.close()

    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as plain:
        plain.sendall(HEADER.pack(VALUE, len(call)) + call)
        asyncio.run(asyncio.wait_for(run(), TIMEOUT))
    assert not (tmp_path / "intruded").exists()


@pytest.mark.parametrize("message", [HEADER.pack(VALUE, 32) + bytes(32), HEADER.pack(VALUE, 1 << 40)], ids=len)
def test_a_client_tells_a_stranger_nothing(message):
    def pose_as_worker(listener):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with context.wrap_socket(listener.accept()[0]) as connection:
            connection.sendall(message)
            try:
                return connection.recv(1)
            except ConnectionResetError:
                return b""

    async def run(listener):
        heard = asyncio.create_task(asyncio.to_thread(pose_as_worker, listener))
        with pytest.raises(ConnectionError, match="not the worker"):
            await Channel.open(*listener.getsockname(), hashlib.sha256(b"the token").hexdigest(), ClientIdentity())
        assert await heard == b""

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(asyncio.wait_for(run(listener), TIMEOUT))


def test_paths_that_others_could_make_stay_on_this_machine(tmp_path, monkeypatch):
    (common := tmp_path / "common" / "mine").mkdir(parents=True)
    common.parent.chmod(0o1777)
    monkeypatch.syspath_prepend(common)
    monkeypatch.setattr("sys.executable", str(common / "python"))
    program = Program(None, Command([SHELL]))
    for host, is_used in (("127.0.0.1", True), ("192.0.2.1", False)):
        assert (str(common) in pickle.loads(program.greeting(slot_at(host)))[1]) == is_used
        assert (str(common / "python") in program.command(slot_at(host)).argv) == is_used
