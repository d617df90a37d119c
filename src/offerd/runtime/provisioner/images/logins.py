"""Chooses the login for a registry from files in the form of Docker's config.json or its older .dockercfg."""

import binascii
import json
import os
import subprocess
from collections.abc import Iterable
from typing import Any

from offerd.runtime.provisioner.images.references import DOCKER_HUB, Origin
from offerd.runtime.provisioner.request import ANY_REGISTRY

HELPER_SECONDS = 60
_AGENTS_SOURCE = "--docker_config"
_HUB_NAMES = ("index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")
_TOKEN_USER = "<token>"  # A credential helper gives this user with an identity token.


class Login:
    """The first login for the image's registry, from the task's own files or else from the agent's."""

    def __init__(self, origin: Origin, own: Iterable[tuple[str, str]], agents: str) -> None:
        """`own` has a description and the text of each file."""
        self._registry = origin.registry
        self._repository = _without_aliases(f"{origin.remote.host or DOCKER_HUB}/{origin.remote.path}")
        self._entry: dict[str, str] = {}
        self._source = ""
        self._unused: list[str] = []
        for source, text in [*own, (_AGENTS_SOURCE, agents)]:
            if text and not self._entry:
                try:
                    self._entry, self._source = self._entry_in(json.loads(text.removeprefix("\ufeff")), source), source
                except (ValueError, AttributeError, TypeError, RecursionError):
                    self._unused.append(f"{source} is not in the form of Docker's config.json")

    def __str__(self) -> str:
        """What tells this login from others. It holds the password."""
        return self._as_file(self._entry)

    def auth_file(self) -> str:
        """The file for skopeo."""
        return self._as_file(self._ask(helper) if (helper := self._entry.get("helper")) else self._entry)

    def explanation(self) -> str:
        """For the message of a failed pull: which login was used, and why others were not."""
        used = [f"the login from {self._source} was used"] if self._entry else ["no login was used"]
        return f" ({'; '.join(used + self._unused)})" if self._entry or self._unused else ""

    def _as_file(self, entry: dict[str, str]) -> str:
        return json.dumps({"auths": {self._registry: entry} if entry else {}})

    def _entry_in(self, config: Any, source: str) -> dict[str, str]:
        helpers = config.pop("credHelpers", None) or {}
        helper = self._best_of(helpers) or config.get("credsStore")
        entries = {name: it for name, it in (config.get("auths", config) or {}).items() if isinstance(it, dict)}
        found = self._best_of(entries)
        if entry := _entry_for_skopeo({name.lower(): value for name, value in (found or {}).items()}):
            return entry
        if helper and source == _AGENTS_SOURCE:
            return {"helper": str(helper)}
        if helper:  # It would run as root.
            self._unused.append(f"{source} names a credential helper, which only {_AGENTS_SOURCE} may")
        elif found is not None:
            self._unused.append(f"the entry in {source} has no auth, username and password, or identitytoken")
        else:
            self._unused.append(f"{source} has no login for {self._registry}")
        return {}

    def _best_of(self, by_name: dict[str, Any]) -> Any:
        """A name is a URL, of which only the host counts, or a host with the start of a repository's path."""
        matches = {}
        for name, value in by_name.items():
            prefix = _without_aliases(name.split("/")[2] if "://" in name else name.removesuffix("/v1/").rstrip("/"))
            if name == ANY_REGISTRY or f"{self._repository}/".startswith(f"{prefix}/"):
                matches[prefix] = value
        return matches[max(matches, key=len)] if matches else None

    def _ask(self, helper: str) -> dict[str, str]:
        is_hub = _without_aliases(self._registry) == DOCKER_HUB
        server = "https://index.docker.io/v1/" if is_hub else self._registry
        command = [f"docker-credential-{helper}", "get"]
        try:
            answer = subprocess.run(
                command, input=os.fsencode(server), capture_output=True, timeout=HELPER_SECONDS, check=True
            )
            found = json.loads(answer.stdout)
            kind = "identitytoken" if found["Username"] == _TOKEN_USER else "password"
            return _entry_for_skopeo({"username": found["Username"], kind: found["Secret"]})
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
            self._entry = {}  # The image may need no login.
            self._unused.append(f"{command[0]}, which {_AGENTS_SOURCE} names, gave no login for {server}")
            return {}


def _entry_for_skopeo(entry: dict[str, Any]) -> dict[str, str]:
    """skopeo reads only `auth` and `identitytoken`, and the token only beside an `auth`."""
    auth, token = entry.get("auth"), entry.get("identitytoken")
    if not auth and (token or (entry.get("username") and entry.get("password"))):
        pair = f"{entry.get('username') or _TOKEN_USER}:{entry.get('password') or ''}"
        auth = binascii.b2a_base64(pair.encode(), newline=False).decode()
    return {name: str(value) for name, value in (("auth", auth), ("identitytoken", token)) if value}


def _without_aliases(name: str) -> str:
    host, slash, path = name.partition("/")
    host = host.lower().removesuffix(":443")
    return (DOCKER_HUB if host in _HUB_NAMES else host) + slash + path
