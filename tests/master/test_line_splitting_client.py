"""Some clients split a stream at newlines, and cut its decoded text by the count of bytes."""

import contextlib
import json

from harness import wire
from harness.messages import ident
from harness.scheduler import PATH


def events(response):
    """The last line of what has come may be unfinished, so an event is seen only when the next one begins."""
    size = int(response.readline())
    while True:
        line = response.readline().decode()
        yield json.loads(line[:size])
        size = int(line[size:])


def test_events_reach_it_at_once_and_whole(cluster):
    subscribe = wire.call_body("SUBSCRIBE", {"framework_info": {"user": "nobody", "name": "lines"}})
    with contextlib.closing(wire.send(cluster.master.port, "POST", PATH, subscribe, None, None)) as connection:
        connection.sock.settimeout(10)  # The next regular heartbeat would come after 15 seconds.
        response = connection.getresponse()
        stream = (event for event in events(response) if event["type"] != "HEARTBEAT")
        framework_id = next(stream)["subscribed"]["framework_id"]
        for name in ("tâche", "任务😀", "plain"):
            call = wire.call_body("RECONCILE", {"tasks": [{"task_id": ident(name)}]}) | {"framework_id": framework_id}
            headers = {"Mesos-Stream-Id": response.headers["Mesos-Stream-Id"]}
            assert cluster.master.request("POST", PATH, call, headers).status == 202
            assert next(stream)["update"]["status"]["task_id"] == ident(name)
