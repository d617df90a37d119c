"""An executor on the v1 executor API, steered by each task's data. Usage: executor.py PID_DIR [silent]

The data is a JSON object whose keys are all optional:

    states       states to report on launch (default: TASK_RUNNING)
    on_kill      states to report on KILL (default: TASK_KILLED)
    status       more fields for each TaskStatus
    write, read  {path: text} to write and [path] to read on launch, relative to the sandbox
    finish_on    report TASK_FINISHED once this path exists
    stubborn     ignore SHUTDOWN

Each status carries a JSON report in its data. The message {"task": ID, "state": STATE} makes it
report a state, {"exit": CODE} makes it exit, and any other message is echoed. With `silent` it
never subscribes. It always exits once PID_DIR is gone.
"""

import base64
import contextlib
import http.client
import json
import os
import sys
import threading
import time
import uuid
from pathlib import Path

TERMINAL = {"TASK_FINISHED", "TASK_FAILED", "TASK_KILLED"}
BROKEN = (OSError, http.client.HTTPException)


def encode(data):
    return base64.b64encode(data).decode()


def post(kind, fields):
    body = {
        "type": kind,
        kind.lower(): fields,
        "framework_id": {"value": os.environ["MESOS_FRAMEWORK_ID"]},
        "executor_id": {"value": os.environ["MESOS_EXECUTOR_ID"]},
    }
    connection = http.client.HTTPConnection(os.environ["MESOS_AGENT_ENDPOINT"])
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    connection.request("POST", "/api/v1/executor", json.dumps(body), headers)
    return connection.getresponse()


def call(kind, **fields):
    with contextlib.suppress(*BROKEN):
        while post(kind, fields).status == 503:  # The agent is still recovering.
            time.sleep(0.05)


def when(condition, action):
    def watch():
        while not condition():
            time.sleep(0.05)
        action()

    threading.Thread(target=watch, daemon=True).start()


class Executor:
    def __init__(self):
        self.scripts = {}
        self.live = set()
        self.unacknowledged_tasks = {}
        self.unacknowledged_updates = {}
        self.subscribed = None

    def serve(self):
        """Handle events until the connection breaks."""
        response = post(
            "SUBSCRIBE",
            {
                "unacknowledged_tasks": list(self.unacknowledged_tasks.values()),
                "unacknowledged_updates": list(self.unacknowledged_updates.values()),
            },
        )
        while response.status == 200 and (length := response.readline()):
            event = json.loads(response.read(int(length)))
            kind = event["type"].lower()
            if handler := getattr(self, f"on_{kind}", None):
                handler(event.get(kind))

    def update(self, task_id, state, **report):
        status = {
            "task_id": {"value": task_id},
            "state": state,
            "source": "SOURCE_EXECUTOR",
            "uuid": encode(uuid.uuid4().bytes),
            "timestamp": time.time(),
            "data": encode(json.dumps({"pid": os.getpid(), **report}).encode()),
            **self.scripts[task_id].get("status", {}),
        }
        if state in TERMINAL:
            self.live.discard(task_id)
        self.unacknowledged_updates[status["uuid"]] = {"status": status}
        call("UPDATE", status=status)

    def on_subscribed(self, subscribed):
        self.subscribed = subscribed

    def on_launch(self, launch):
        task = launch["task"]
        task_id = task["task_id"]["value"]
        script = self.scripts[task_id] = json.loads(base64.b64decode(task["data"]))
        self.unacknowledged_tasks[task_id] = task
        self.live.add(task_id)
        for path, text in script.get("write", {}).items():
            Path(path).write_text(text)
        report = {
            "task": task,
            "subscribed": self.subscribed,
            "cwd": str(Path.cwd()),
            "environment": {k: v for k, v in os.environ.items() if k.startswith(("MESOS_", "CASE_"))},
            "read": {p: Path(p).read_text() if Path(p).exists() else None for p in script.get("read", [])},
        }
        for state in script.get("states", ["TASK_RUNNING"]):
            self.update(task_id, state, **report)
        if "finish_on" in script:
            when(Path(script["finish_on"]).exists, lambda: self.update(task_id, "TASK_FINISHED"))

    def on_launch_group(self, launch):
        for task in launch["task_group"]["tasks"]:
            self.on_launch({"task": task})

    def on_kill(self, kill):
        task_id = kill["task_id"]["value"]
        if task_id in self.live:
            for state in self.scripts[task_id].get("on_kill", ["TASK_KILLED"]):
                self.update(task_id, state, kill=kill)

    def on_acknowledged(self, acknowledged):
        self.unacknowledged_tasks.pop(acknowledged["task_id"]["value"], None)
        self.unacknowledged_updates.pop(acknowledged["uuid"], None)

    def on_message(self, message):
        try:
            order = dict(json.loads(base64.b64decode(message["data"])))
        except (TypeError, ValueError):
            order = {}
        if "exit" in order:
            os._exit(order["exit"])
        elif "state" in order:
            self.update(order["task"], order["state"])
        else:
            call("MESSAGE", data=message["data"])

    def on_shutdown(self, _):
        if not any(script.get("stubborn") for script in self.scripts.values()):
            for task_id in sorted(self.live):
                self.update(task_id, "TASK_KILLED")
            # Leave the agent time to take the updates in before it sees the exit.
            threading.Timer(0.5, os._exit, [0]).start()


def main():
    pid_dir = Path(sys.argv[1])
    (pid_dir / str(os.getpid())).touch()
    when(lambda: not pid_dir.exists(), lambda: os._exit(1))
    if "silent" in sys.argv[2:]:
        threading.Event().wait()
    executor = Executor()
    while True:
        with contextlib.suppress(*BROKEN):
            executor.serve()
        if os.environ.get("MESOS_CHECKPOINT") not in ("1", "true"):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main()
