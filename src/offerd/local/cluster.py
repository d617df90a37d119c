"""Starting a `keeper` and talking to it. This module imports little, so that the daemons start early."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping


def agent_flags(number: int, resources: str | None, attributes: str | None, ports: range | None) -> list[str]:
    """Each agent, counted from 1, has a host name and task ports of its own, as if it were another machine."""
    resources = (resources or "").strip()
    if ports and not re.search(r"(^|[;\n])\s*ports\s*[(:]", resources) and not resources.startswith(("[", "file://")):
        resources += f";ports:[{ports[0]}-{ports[-1]}]"
    given = {"resources": resources, "attributes": attributes}
    fixed = {"port": 0, "hostname": f"127.0.0.{number}", "registration_backoff_factor": "10ms", "switch_user": False}
    return as_arguments(fixed | {name: value for name, value in given.items() if value})


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}={it if isinstance(it, str) else json.dumps(it, default=str)}" for name, it in flags.items()]


class KeeperLink:
    """Making one starts the daemons, and returns at once."""

    def __init__(self, master_flags: Mapping[str, object], flags_of_agents: list[list[str]]) -> None:
        plan = as_arguments({"port": 0, "hostname": "127.0.0.1", **master_flags}), flags_of_agents
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "offerd.local.launcher", json.dumps(plan)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._keeper.stdin and self._keeper.stdout
        self._orders, self.pipe = self._keeper.stdin, self._keeper.stdout

    def order(self, *words: object) -> None:
        """Read the news up to its answer before giving another."""
        self._orders.write(json.dumps(words).encode() + b"\n")

    def news(self) -> dict[str, str]:
        news: dict[str, str] = json.loads(self.pipe.readline() or b'{"error": "The local cluster was stopped."}')
        return news

    def close(self) -> None:
        """Returns once everything is gone. Closing the pipe would not do, since a forked child may hold it too."""
        self._keeper.communicate(b"\n")
