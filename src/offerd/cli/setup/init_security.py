"""`offerd init-security`: a CA, and a folder of certificates and secrets for each machine and for the operator."""

import json
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from offerd.cli.options import Parser, checked
from offerd.cli.setup.security_folder import (
    OPERATOR,
    VERSION_FILE,
    agent_secrets,
    aliases,
    file_errors,
    hosts,
    new_credential,
    write_folder,
)
from offerd.client.connection.config import DEFAULT_PORT, VERSION
from offerd.model.access.credentials import parse_credentials
from offerd.model.access.users import AGENT_PREFIX, ALL_AGENTS
from offerd.model.errors import InvalidError
from offerd.model.parsers import integer
from offerd.net.auth.certificates import Authority, hosts_of, key_pem, load_key, new_key

_EPILOG = "Run it again with more hosts to add them. It keeps every key and secret, unless you give --upgrade."
_NEW = (
    "Copy each folder of masters/ and agents/ to its machine alone, as the daemon's --security_dir.\n"
    "Copy client/ to ~/.config/offerd for the command line. Keep ca/ to yourself, to add machines later."
)
_RENEWED = "Copy each machine's cert.pem and ca.pem over those that it has. Its daemon takes them up without a restart."
_UPGRADED = (
    "Copy the folders to their machines again. Restart the masters, and then the agents. Last, delete the line of\n"
    f"'{ALL_AGENTS}' from the file 'credentials' of ca/ and of each master, and restart the masters once more."
)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("init-security", epilog=_EPILOG)
    parser.add_argument("dir", metavar="DIR", type=Path, help="the folder for the files; it is made if need be")
    for kind in ("masters", "agents"):
        parser.add_argument(f"--{kind}", type=checked(hosts), default=(), metavar="HOST,...", help="names or addresses")
    parser.add_argument(
        "--port", type=checked(integer(1, 65535)), help=f"the masters' port (default: as before, or {DEFAULT_PORT})"
    )
    parser.add_argument("--renew", action="store_true", help="replace every certificate in DIR with a new one")
    parser.add_argument("--upgrade", action="store_true", help="give each agent in a DIR from 0.1.0 its own identity")
    options = parser.parse_args(arguments)
    folder, masters, agents = options.dir, options.masters, options.agents
    with file_errors():
        if not (folder / "ca").exists():
            if options.renew or options.upgrade:
                raise InvalidError(f"{folder} has no folder ca/. Give the DIR that 'offerd init-security' made.")
            if not (masters or agents):
                masters = agents = ("localhost",)
        if not (masters or (folder / "client").exists()):
            parser.error("name the masters too, with --masters")
        names = {host: aliases(host) for host in (*masters, *agents)}
        folder.mkdir(0o700, parents=True, exist_ok=True)
        security = SecurityFolder(folder)
        if options.upgrade:
            security.upgrade()
        if options.renew:
            security.renew(names)
        for host in masters:
            security.add(f"masters/{host}", names[host], security.master_secrets())
        for host in agents:
            security.add(f"agents/{host}", names[host], security.agent_secrets(host))
        security.add_client(masters, options.port)
    print("\n" + (_UPGRADED if options.upgrade else _RENEWED if options.renew else _NEW))


class SecurityFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = own = folder / "ca"
        if not own.exists():
            ca = Authority.of(new_key())
            files = {"ca.pem": ca.pem, "key.pem": key_pem(ca.key), "credentials": new_credential(OPERATOR)}
            write_folder(own, files | VERSION_FILE)
        self._has_identities = (own / "version").exists()
        self._for_masters = (own / "credentials").read_text()
        try:
            self._ca = Authority.load((own / "ca.pem").read_bytes(), (own / "key.pem").read_bytes())
            known = parse_credentials(self._for_masters)
            self._login = {"principal": OPERATOR, "secret": known[OPERATOR].secret}
            self._shared: dict[str, str] = {}  # The files that all agents have in common, in a folder from 0.1.0.
            if not self._has_identities:
                for_agents = (own / "http_credentials").read_text()
                credential = f"{ALL_AGENTS} {known[ALL_AGENTS].secret}\n"
                self._shared = {"credential": credential, "http_credentials": for_agents}
                self._login["agent_secret"] = parse_credentials(for_agents)[OPERATOR].secret
        except (ValueError, KeyError, InvalidError):
            raise InvalidError(f"{own} is damaged. Restore it, or start anew in another folder.") from None

    def master_secrets(self) -> dict[str, str]:
        return {"credentials": self._for_masters} | (self._signing_files() if self._has_identities else {})

    def agent_secrets(self, host: str) -> dict[str, str]:
        own = agent_secrets(AGENT_PREFIX + host, self._ca.secret_of(AGENT_PREFIX + host))
        return own if self._has_identities else {"jwt_secret_key": own["jwt_secret_key"]} | self._shared

    def add(self, name: str, names: Iterable[str], files: dict[str, str]) -> None:
        if (folder := self._folder / name).exists():
            print(f"kept {folder}")
            return
        key = new_key()
        certificate = self._ca.issue(f"offerd {name}", names, key.public_key())
        write_folder(folder, {"ca.pem": self._ca.pem, "cert.pem": certificate, "key.pem": key_pem(key)} | files)

    def add_client(self, masters: Iterable[str], port: int | None) -> None:
        """Write the operator's login, or add the new masters to it."""
        pems = {f"{name}_file": f"{name}.pem" for name in ("ca", "cert", "key")}
        settings = self._client_settings() or {"version": VERSION, "masters": [], **self._login, **pems}
        listed = settings["masters"]
        usual_port = listed[0].rpartition(":")[2] if listed and listed[0].startswith("https://") else DEFAULT_PORT
        added = [url for host in masters if (url := f"https://{host}:{port or usual_port}") not in listed]
        files = _config_file(settings | {"masters": listed + added})
        if listed and added:
            write_folder(self._folder / "client", files)
        else:
            self.add("client", (), files)

    def renew(self, names: dict[str, list[str]]) -> None:
        """The keys stay, so the files may be copied in any order. A host in `names` also gets its present addresses."""
        self._ca = ca = Authority.of(self._ca.key)
        renewed = {}
        for folder in (*self._folders("masters/*"), *self._folders("agents/*"), *self._folders("client")):
            try:
                key, earlier = load_key((folder / "key.pem").read_bytes()), hosts_of((folder / "cert.pem").read_bytes())
            except ValueError:
                raise InvalidError(f"{folder} is damaged. Remove it, and name its host to make it again.") from None
            name = f"offerd {folder.relative_to(self._folder)}"
            renewed[folder] = ca.issue(name, names.get(folder.name, earlier) if earlier else (), key.public_key())
        write_folder(self._own, {"ca.pem": ca.pem})
        for folder, certificate in renewed.items():
            write_folder(folder, {"ca.pem": ca.pem, "cert.pem": certificate})

    def upgrade(self) -> None:
        """The masters keep the agents' shared principal, since agents that still use it would exit."""
        if self._has_identities:
            raise InvalidError(f"{self._folder} needs no upgrade: each of its agents has an identity.")
        self._has_identities = True
        del self._login["agent_secret"]
        for folder in self._folders("masters/*"):
            write_folder(folder, self._signing_files())
        for folder in self._folders("agents/*"):
            files = self.agent_secrets(folder.name)
            del files["jwt_secret_key"]  # Running executors have tokens that the present one signed.
            write_folder(folder, files)
        if settings := self._client_settings():
            settings.pop("agent_secret", None)
            write_folder(self._folder / "client", _config_file(settings))
        write_folder(self._own, VERSION_FILE)

    def _signing_files(self) -> dict[str, str]:
        return VERSION_FILE | {"ca_key.pem": key_pem(self._ca.key)}

    def _folders(self, pattern: str) -> list[Path]:
        return sorted(file.parent for file in self._folder.glob(f"{pattern}/cert.pem"))

    def _client_settings(self) -> dict[str, Any] | None:
        if not (file := self._folder / "client" / "config.toml").parent.exists():
            return None
        try:
            settings = tomllib.loads(file.read_text("utf-8-sig"))
            return settings | {"masters": [str(it) for it in settings["masters"]]}
        except (ValueError, KeyError, TypeError):
            raise InvalidError(f"{file} is damaged. Remove its folder, and name the masters again.") from None


def _config_file(settings: dict[str, Any]) -> dict[str, str]:
    return {"config.toml": "".join(f"{key} = {json.dumps(it)}\n" for key, it in settings.items())}
