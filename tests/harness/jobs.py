"""A client for /offerd/jobs that finds the leader, and repeats a call until it is answered."""

import contextlib
import json
import uuid
from urllib.parse import urlencode

import psutil

from . import wire
from .cluster import USER
from .waiting import TIMEOUT, eventually

_TRY_AGAIN = (307, 502, 503)


def framework_of(master):
    """The process of this master's jobs framework, or None. To stop a child before its `exec` would stop the master."""
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(master.process.pid).children()
        return next((it for it in children if "offerd.jobs" in it.cmdline()), None)


class Jobs:
    def __init__(self, *masters, auth=None, patience=3 * TIMEOUT):
        self._masters, self._auth, self._patience = masters, auth, patience

    def request(self, path, body=None, /, **query):
        """A POST if there is a body."""
        method, target = "GET" if body is None else "POST", f"/offerd/jobs{path}?{urlencode(query)}"

        def answer():
            for master in self._masters:
                with contextlib.suppress(*wire.BROKEN):
                    response = wire.request(master.port, method, target, body, None, self._auth, master.flags["ip"])
                    if response.status not in _TRY_AGAIN:
                        return response
            return None

        return eventually(answer, self._patience, lambda: f"no master answers {target}")

    def get(self, path="", /, **query):
        return self.request(path, **query).json()

    def post(self, path, /, **fields):
        return self.request(path, {"account": USER, **fields}).json()

    def submit(self, script="true", **settings):
        """Return the job's ID."""
        settings = {"command": ["sh", "-c", script], "cpus": 0.1, "mem": 32, **settings}
        return self.post("/submit", settings=settings, token=uuid.uuid4().hex)["id"]

    def wait(self, name):
        def ended():
            return (job := self.get("/job", name=name, wait=2))["ended"] and job

        return eventually(ended, self._patience, lambda: json.dumps(self.get("/job", name=name)))

    def states(self):
        return {job["id"]: job["state"] for job in self.get(limit=10_000)["items"]}

    def attempts(self, name):
        pages = [self.get("/attempts", job=name, limit=10_000)]
        while pages[-1]["next"] is not None:
            pages.append(self.get("/attempts", job=name, limit=10_000, before=pages[-1]["next"]))
        # A later record of an attempt corrects an earlier one.
        return list({it["task_id"]: it for page in reversed(pages) for it in page["items"]}.values())
