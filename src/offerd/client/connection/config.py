"""The file, and the variables, that tell the command line and the library how to reach a cluster.

The command line reads this module while it parses its arguments, so keep its imports light.
"""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from offerd.model.errors import InvalidError

VERSION = 1
DEFAULT_PORT = 5050
DEFAULT_MASTER = f"127.0.0.1:{DEFAULT_PORT}"


@dataclass(frozen=True)
class ClientConfig:
    """The settings of config.toml."""

    masters: tuple[str, ...] = ()
    principal: str = ""
    secret: str = field(default="", repr=False)
    agent_secret: str = field(default="", repr=False)  # For agents that take no token from the master.
    ca: str = field(default="", repr=False)  # The text of a `ca_file`, so that a login can be one file.
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    cert: str = field(default="", repr=False)  # The text of a `cert_file` and its `key_file`.

    @property
    def has_ca(self) -> bool:
        return bool(self.ca or self.ca_file)


_TEXTS = [it.name for it in fields(ClientConfig) if it.name != "masters"]


def default_master() -> str:
    return os.environ.get("OFFERD_MASTER") or next(iter(read_config().masters), DEFAULT_MASTER)


def own_account() -> str:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a container, the user may have no name.
        return str(os.getuid())


def from_environment() -> dict[str, Any]:
    return {name: text for name in _TEXTS if (text := os.environ.get(f"OFFERD_{name.upper()}"))}


def read_config() -> ClientConfig:
    """Read $OFFERD_CONFIG, or else ~/.config/offerd/config.toml if that exists."""
    named = os.environ.get("OFFERD_CONFIG")
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "offerd", "config.toml")
    file = Path(os.path.expanduser(named or usual))  # noqa: PTH111  `Path` raises for a user without a home.
    if not named and not os.path.exists(file):  # noqa: PTH110  `Path` raises for a home that cannot be entered.
        return ClientConfig()
    import tomllib

    try:
        return _config(tomllib.loads(file.read_text("utf-8-sig")), file.absolute().parent)
    except OSError as error:
        # The variable may hold the file's content by mistake, and with it a secret.
        shown = "the file that OFFERD_CONFIG names" if "=" in str(file) else file
        raise InvalidError(f"Cannot read {shown}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidError(f"Bad {file}: it is not UTF-8 text; save it as UTF-8.") from None
    except ValueError as error:
        raise InvalidError(f"Bad {file}: {error}.") from None


def _config(table: dict[str, Any], folder: Path) -> ClientConfig:
    if table.pop("version", VERSION) != VERSION:
        raise ValueError(f"this offerd reads only version {VERSION}; upgrade it")
    masters = table.pop("masters", None)
    if not (masters and isinstance(masters, list) and all(isinstance(it, str) for it in masters)):
        raise ValueError('say which cluster it is for, as in masters = ["https://master1:5050"]')
    for name, value in table.items():
        if name not in _TEXTS or not isinstance(value, str):
            raise ValueError(f"{name!r} must be one of {', '.join(_TEXTS)}, with its value in quotes")
    files = {name: str(folder / value) for name, value in table.items() if name.endswith("_file") and value}
    return ClientConfig(tuple(masters), **table | files)
