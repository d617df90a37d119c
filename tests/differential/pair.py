"""Two clusters, one of offerd and one of the real Mesos, that are given the same steps."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wire
from harness.cluster import MESOS, OFFERD, Cluster
from harness.waiting import TIMEOUT

from .deliberate import DIFFERENT_FACTS, REFUSED_BY_MESOS, REFUSED_BY_OFFERD

# Of these, only the JSON type is compared.
VOLATILE = re.compile(
    r"(time|timestamp|time_seconds|time(stamp)?\.nanoseconds|uuid|uuid\.value|pid|port|\.ip|message|leader|data|statistics\.\w+)$"
)


class DeliberateRefusal(Exception):
    """offerd refused a step as the docs say it does. Mesos is spared the step, so that the two stay alike."""


class Side(Cluster):
    """`names` holds what differs between the clusters, such as the agent's ID under "$agent"."""

    def __init__(self, directory, command):
        directory.mkdir()
        super().__init__(directory, command)
        self.names = {"$executor": self.executor_command}
        self.agent = self.framework = None
        self.words, self._known = "", set()

    def start(self, resources, master_flags=None, **agent_flags):
        flags = {"allocation_interval": "10ms", "agent_ping_timeout": "5mins", **(master_flags or {})}
        master = self.start_master(**flags)
        self.agent = self.add_agent(resources, **agent_flags)
        # The launcher of the real agent puts its work directory a little deeper.
        self.names["$work"] = self.agent.flags["work_dir"] + "/agents/0/work" * (self.command is MESOS)
        self.names |= {"$agent": self.agent.id, "$master": master.get("/state")["id"]}

    def join(self, *roles, **options):
        self.framework = self.subscribe(*roles, **options)
        self.names["$framework"] = self.framework.id
        return self.framework

    def fill(self, template):
        text = json.dumps(template)
        for name, value in self.names.items():
            text = text.replace(name, json.dumps(value)[1:-1])
        return json.loads(text)

    def facts(self, value, path=""):
        """Every leaf of some JSON, as "path = value". The order and number of a list's items do not count."""
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else [(None, item) for item in value]
            below = [self.facts(it, f"{path}[]" if key is None else f"{path}.{self._blank(key)}") for key, it in items]
            return set().union(*below) or {f"{path} = {value}"}
        if isinstance(value, int | float) and not isinstance(value, bool):
            value = round(float(value), 9)
        return {f"{path} = {type(value).__name__ if VOLATILE.search(path) else self._blank(repr(value))}"}

    def changes(self, state):
        """The facts that have come and gone since the last look, so that one difference is reported once."""
        before, self._known = self._known, self.facts(state)
        return {"new": sorted(self._known - before), "gone": sorted(before - self._known)}

    def _blank(self, text):
        for name, value in sorted(self.names.items(), key=lambda item: -len(item[1])):
            text = text.replace(value, name)
        text = re.sub(r"\$master-[OI]\d+", "$offer", text)
        return re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "$uuid", text)

    def status(self, response):
        """The status code. What came with it is kept for the report."""
        self.said(response.body.decode(errors="replace") if response.status >= 400 else "")
        assert response.status != 500 or self.command is MESOS, response.body
        return response.status

    def said(self, text):
        self.words += text[:200]
        if self.command is OFFERD and any(words in text for words in REFUSED_BY_OFFERD):
            raise DeliberateRefusal


class Pair:
    def __init__(self, directory):
        self._directory, self._set_up, self._round = directory, None, 0
        self._differences = []
        self._make_sides()

    def _make_sides(self):
        self.ours = Side(self._directory / f"offerd{self._round}", OFFERD)
        self.theirs = Side(self._directory / f"mesos{self._round}", MESOS)

    def begin(self, set_up):
        self._set_up = set_up
        self.both(set_up)

    def _begin_anew(self):
        """After a step that crashed the real Mesos, or that only offerd is meant to take."""
        self.close()
        self._round += 1
        self._make_sides()
        self.both(self._set_up)

    def both(self, action):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(action, (self.ours, self.theirs)))

    def compare(self, label, step):
        """Take one step on each side, and note how the JSON that it returns differs."""
        self.ours.words = self.theirs.words = ""
        try:
            ours = self.ours.facts(step(self.ours))
        except DeliberateRefusal:
            return
        try:
            theirs = self.theirs.facts(step(self.theirs))
        except wire.BROKEN:
            self.theirs.master.process.wait(TIMEOUT)
            self._begin_anew()
            return
        lines = [f"  only {'offerd' if fact in ours else 'Mesos'} {fact}" for fact in sorted(ours ^ theirs)]
        lines = [it[:250] for it in lines if not any(re.search(pattern, label + it) for pattern in DIFFERENT_FACTS)]
        if lines and any(words in self.theirs.words for words in REFUSED_BY_MESOS):
            self._begin_anew()
        elif lines:
            words = [f"  {side.directory.name} said: {side.words}" for side in (self.ours, self.theirs) if side.words]
            self._differences.append("\n".join([label, *lines, *words]))

    def finish(self):
        for log in self._directory.glob("offerd*/*.log"):
            assert "Traceback" not in log.read_text(errors="replace"), log
        if self._differences:
            pytest.fail("\n".join(self._differences), pytrace=False)

    def close(self):
        self.both(Side.close)
