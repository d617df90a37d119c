"""All the settings of a job's tasks as plain data, which a command line, a file or a store can hold."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

import msgspec

from offerd.client.jobs.command import Command, HealthCheck
from offerd.client.jobs.request import Constraint, Request
from offerd.model.errors import InvalidError
from offerd.model.roles import validate_role

_IN_COMMAND = {"argv": "command", "environment": "env", "uris": "fetch"}  # Our names for fields of `Command`.


class Template(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A `Request` and a `Command` in one flat record, with the names of the options of `offerd run`.

    Each field means what it does in one of those two classes, which also check it. It holds only what JSON and TOML do.
    """

    command: list[str] = []
    env: dict[str, str] = {}
    env_from: dict[str, str] = {}
    secrets: dict[str, str] = {}
    secret_files: dict[str, str] = {}
    upload: str = ""  # This and the next are paths on the user's machine, or the digests of what has been sent.
    requirements: str = ""
    python: str = ""
    fetch: list[str] = []
    labels: dict[str, str] = {}
    health: dict[str, Any] | None = None  # The arguments of a `HealthCheck`.
    grace_period: float | str | None = None

    image: str = ""
    pull: bool = False
    docker: list[str] | None = None
    workdir: str = ""
    volumes: list[str] = []
    network: str = ""
    publish: list[int | str] = []
    shm_size: float | str | None = None

    cpus: float = 1
    mem: float | str = 128
    disk: float | str = 0
    gpus: int = 0
    ports: int | list[int] = 0
    resources: dict[str, float] = {}

    count: int = 1
    constraints: list[str] = []  # Such as "rack=r1".
    gang: bool = False
    torch: bool = False
    one_per: str | None = None
    same: str | None = None
    spread: str | None = None
    prefer: str = "reserved"

    role: str | None = None
    time_limit: float | str | None = None
    priority: int = 0
    preemptible: bool = False

    def __post_init__(self) -> None:
        self.to_request()
        if self.role is not None:
            validate_role(self.role)
        if any("\0" in it for it in (*self.command, *self.env.values(), self.python)):
            raise InvalidError("No argument or variable can hold a NUL character.")
        if self.python and not self.requirements:
            raise InvalidError("`python` says what to build `requirements` with. Name that file, or leave it out.")
        for name in (*self.env, *self.env_from, *self.secrets):
            if not name or "=" in name or "\0" in name:
                raise InvalidError(f"{name!r} cannot name a variable.")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Read a table of TOML or an object of JSON, or raise `InvalidError`."""
        _require_known(settings, cls.__struct_fields__)
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise InvalidError(f"{str(error).replace('`$.', '`')}.") from None

    def to_settings(self) -> dict[str, Any]:
        """The settings that are not defaults, as `from_settings` takes them."""
        settings: dict[str, Any] = msgspec.to_builtins(self)
        return settings

    def to_command(self) -> Command:
        """This packs `upload` and `requirements`, if they are paths."""
        return self._command()

    def to_request(self) -> Request:
        constraints = [Constraint.parse(text) for text in self.constraints]
        return self._command("upload", "requirements").completed(
            Request(**self._arguments_of(Request, "constraints"), constraints=constraints)
        )

    @property
    def capabilities(self) -> list[str]:
        """What a `Scheduler` needs in order to be offered the agents that these tasks ask for."""
        attributes = [self.one_per, self.same, self.spread, *(Constraint.parse(it).name for it in self.constraints)]
        names_a_domain = any(name and name.startswith("domain.") for name in attributes)
        return ["GPU_RESOURCES"] * bool(self.gpus) + ["REGION_AWARE"] * names_a_domain

    def _command(self, *left_out: str) -> Command:
        return Command(**self._arguments_of(Command, "time_limit", *left_out), health_check=self._health_check())

    def _arguments_of(self, kind: type[Command | Request], *left_out: str) -> dict[str, Any]:
        ours = {it.name: _IN_COMMAND.get(it.name, it.name) for it in fields(kind) if it.name not in left_out}
        return {theirs: getattr(self, name) for theirs, name in ours.items() if name in Template.__struct_fields__}

    def _health_check(self) -> HealthCheck | None:
        if self.health is None:
            return None
        _require_known(self.health, HealthCheck.__struct_fields__, " of `health`")
        return HealthCheck(**self.health)


def _require_known(settings: Mapping[str, Any], known: tuple[str, ...], where: str = "") -> None:
    for name in settings:
        if name not in known:
            from difflib import get_close_matches

            likely = get_close_matches(str(name), known, n=1)
            remedy = f"Did you mean {likely[0]!r}?" if likely else f"The settings are {', '.join(known)}."
            raise InvalidError(f"{name!r} is not a setting{where}. {remedy}")
