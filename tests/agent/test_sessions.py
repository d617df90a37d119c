"""Commands that an operator runs inside a task's container."""

import http.client
import json
import signal
import threading
import uuid

import psutil
import pytest

from harness import messages as m
from harness.cluster import is_running
from harness.waiting import becomes
from offerd.wire import recordio

from .tasks import command_task

RECORDS = {"Accept": "application/recordio", "Message-Accept": "application/json"}


class Session:
    def __init__(self, agent, parent, script, **fields):
        self.agent, self.id = agent, {"value": str(uuid.uuid4()), "parent": parent}
        launch = {"container_id": self.id, "command": {"value": script}, **fields}
        call = {"type": "LAUNCH_NESTED_CONTAINER_SESSION", "launch_nested_container_session": launch}
        self.connection = self._post(json.dumps(call), {"Content-Type": "application/json", **RECORDS})
        self.response = self.connection.getresponse()
        self._decoder, self.output = recordio.Decoder(), {"STDOUT": b"", "STDERR": b""}

    def _post(self, body, headers):
        connection = http.client.HTTPConnection(self.agent.address, timeout=20)
        connection.request("POST", "/api/v1", body, headers)
        return connection

    def read(self, until=None):
        while not (until and until in self.output["STDOUT"]) and (data := self.response.read1()):
            for record in map(json.loads, self._decoder.feed(data)):
                self.output[record["data"]["type"]] += m.decode(record["data"]["data"])
        return self.output["STDOUT"]

    def send(self, *inputs):
        """Bytes for stdin, or control messages. Returns the status."""
        records = [
            {"type": "DATA", "data": {"type": "STDIN", "data": m.encode(it)}}
            if isinstance(it, bytes)
            else {"type": "CONTROL", "control": it}
            for it in inputs
        ]
        parts = [{"type": "CONTAINER_ID", "container_id": self.id}]
        parts += [{"type": "PROCESS_IO", "process_io": record} for record in records]
        calls = ({"type": "ATTACH_CONTAINER_INPUT", "attach_container_input": part} for part in parts)
        headers = {"Content-Type": "application/recordio", "Message-Content-Type": "application/json"}
        return self._post((recordio.encode(json.dumps(it).encode()) for it in calls), headers).getresponse().status

    def status(self):
        return self.agent.query("WAIT_CONTAINER", container_id=self.id)["exit_status"]


@pytest.fixture
def task(cluster):
    """An agent, and the container of a task on it."""
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    environment = {"variables": [{"name": "COLOUR", "value": "teal"}]}
    framework.launch(agent, command_task(agent, "t", "sleep 100", environment=environment))
    return agent, framework.update("t", state="TASK_RUNNING")["container_status"]["container_id"]


def test_output_status_and_input(task):
    process = psutil.Process(task[0].process.pid)
    before = process.num_fds()
    session = Session(*task, "echo $COLOUR; ls stdout >&2; exit 3")
    session.read()
    assert (session.output, session.status()) == ({"STDOUT": b"teal\n", "STDERR": b"stdout\n"}, 3 << 8)

    echo, piece = Session(*task, "cat"), bytes(range(256)) * 1024
    assert echo.send() == 200, "a client may try the connection first, which leaves stdin open"
    sender = threading.Thread(target=echo.send, args=[piece] * 20 + [b""])
    sender.start()
    assert echo.read() == piece * 20
    sender.join()
    becomes(lambda: process.num_fds() <= before, True)


def test_terminal(task):
    session = Session(*task, "read line; stty size; echo got $line", container={"type": "MESOS", "tty_info": {}})
    session.send({"type": "TTY_INFO", "tty_info": {"window_size": {"rows": 30, "columns": 100}}}, b"hi\n")
    assert session.read().split() == [b"hi", b"30", b"100", b"got", b"hi"]


def test_session_ends_with_its_client_a_signal_or_its_task(task):
    agent, container = task
    deserted, signalled, orphaned = (Session(*task, "echo $$; exec sleep 100") for _ in range(3))
    pid = int(deserted.read(until=b"\n"))
    deserted.response.close()
    deserted.connection.close()
    becomes(lambda: is_running(pid), False)
    assert agent.post("REMOVE_CONTAINER", container_id=signalled.id) == 409
    assert agent.post("KILL_CONTAINER", container_id=signalled.id, signal=signal.SIGTERM) == 200
    assert signalled.status() == signal.SIGTERM
    assert agent.post("KILL_CONTAINER", container_id=container) == 200
    assert orphaned.status() == signal.SIGKILL


def test_refusals(task):
    agent, container = task
    assert Session(agent, m.ident("absent"), "true").response.status == 404
    missing = Session(*task, "", command={"value": "no-such-program", "shell": False})
    assert (missing.response.status, b"no-such-program" in missing.response.read()) == (400, True)
    assert b"container.hostname" in Session(*task, "true", container={"type": "MESOS", "hostname": "h"}).response.read()
    assert agent.post("WAIT_CONTAINER", container_id=m.ident("absent")) == 404
    assert agent.post("KILL_CONTAINER", container_id=container, signal=999) == 400
    assert agent.post("ATTACH_CONTAINER_INPUT", type="CONTAINER_ID") == 415
    assert Session(*task, "cat").send({"type": "HEARTBEAT"}, {"tty_info": 5}) == 400
    assert "Traceback" not in agent.log.read_text()
