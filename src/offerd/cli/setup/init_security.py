"""`offerd init-security`: a CA, and a folder of certificates and secrets for each machine and for the operator."""

import json
import re
import secrets
import socket
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from offerd.cli.options import Parser, checked
from offerd.cli.setup.certificates import Identity, issue, new_ca
from offerd.client.connection.config import DEFAULT_PORT, VERSION
from offerd.model.access.credentials import parse_credentials
from offerd.model.errors import InvalidError
from offerd.model.parsers import integer, names
from offerd.runtime.filesystem.trees import remove_tree

OPERATOR, AGENT = "admin", "agent"
SECRET_BYTES = 32
_HOST = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_PUBLIC = ("ca.pem", "cert.pem")


def main(arguments: Sequence[str]) -> None:
    parser = Parser("init-security", epilog="Run it again with more hosts to add them. It changes nothing that exists.")
    parser.add_argument("dir", metavar="DIR", type=Path, help="the folder for the files; it is made if need be")
    for kind in ("masters", "agents"):
        parser.add_argument(
            f"--{kind}", type=checked(_hosts), default=(), metavar="HOST,...", help="names or addresses"
        )
    parser.add_argument(
        "--port", type=checked(integer(1, 65535)), default=DEFAULT_PORT, help="the masters' port (default: %(default)s)"
    )
    options = parser.parse_args(arguments)
    folder, masters, agents = options.dir, options.masters, options.agents
    if not (masters or agents or (folder / "ca").exists()):
        masters = agents = ("localhost",)
    if not (masters or (folder / "client").exists()):
        parser.error("name the masters too, with --masters")
    aliases = {host: _aliases(host) for host in (*masters, *agents)}
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        security = SecurityFolder(folder)
        for host in masters:
            security.add_master(host, aliases[host])
        for host in agents:
            security.add_agent(host, aliases[host])
        security.add_client(f"https://{host}:{options.port}" for host in masters)
    except OSError as error:
        raise InvalidError(f"Cannot use {error.filename}: {error.strerror}.") from None
    print(
        "\nCopy each folder of masters/ and agents/ to its machine alone, as the daemon's --security_dir.\n"
        "Copy client/ to ~/.config/offerd for the command line. Keep ca/ to yourself, to add machines later."
    )


class SecurityFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, own = folder, folder / "ca"
        if not own.exists():
            ca = new_ca()
            files = {"ca.pem": ca.certificate_pem, "key.pem": ca.key_pem, "credentials": _secrets(OPERATOR, AGENT)}
            _write(own, files | {"http_credentials": _secrets(OPERATOR)})
        self._for_masters, self._for_agents = ((own / name).read_text() for name in ("credentials", "http_credentials"))
        try:
            self._ca = Identity.load((own / "ca.pem").read_bytes(), (own / "key.pem").read_bytes())
            known = parse_credentials(self._for_masters)
            self._operator, self._agent = known[OPERATOR], known[AGENT]
            self._operator_on_agents = parse_credentials(self._for_agents)[OPERATOR]
        except (ValueError, TypeError, KeyError, InvalidError):
            raise InvalidError(f"{own} is damaged. Restore it, or start anew in another folder.") from None

    def add_master(self, host: str, aliases: Iterable[str]) -> None:
        self._add(f"masters/{host}", aliases, {"credentials": self._for_masters})

    def add_agent(self, host: str, aliases: Iterable[str]) -> None:
        files = {
            "credential": f"{AGENT} {self._agent.secret}\n",
            "http_credentials": self._for_agents,
            "jwt_secret_key": secrets.token_hex(SECRET_BYTES),
        }
        self._add(f"agents/{host}", aliases, files)

    def add_client(self, masters: Iterable[str]) -> None:
        settings = {
            "version": VERSION,
            "masters": list(masters),
            "principal": OPERATOR,
            "secret": self._operator.secret,
            "agent_secret": self._operator_on_agents.secret,
            **{f"{name}_file": f"{name}.pem" for name in ("ca", "cert", "key")},
        }
        self._add("client", (), {"config.toml": "".join(f"{key} = {json.dumps(it)}\n" for key, it in settings.items())})

    def _add(self, name: str, hosts: Iterable[str], files: dict[str, str]) -> None:
        if (folder := self._folder / name).exists():
            print(f"kept {folder}")
            return
        own = issue(self._ca, f"offerd {name}", hosts)
        pems = {"ca.pem": self._ca.certificate_pem, "cert.pem": own.certificate_pem, "key.pem": own.key_pem}
        _write(folder, pems | files)


def _hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(host.removesuffix(".") for host in names(text.lower()))
    if not hosts or not all(map(_HOST.fullmatch, hosts)):
        raise ValueError("expected names or IPv4 addresses without ports, separated by commas")
    return hosts


def _aliases(host: str) -> list[str]:
    """The names for a host's certificate. Daemons call each other by address, and local callers may use loopback."""
    try:
        addresses = [host] if re.fullmatch(r"[0-9.]+", host) else socket.gethostbyname_ex(host)[2]
        socket.inet_pton(socket.AF_INET, addresses[0])
    except (OSError, UnicodeError):
        raise InvalidError(f"Cannot find the address of {host!r}. Give its IPv4 address.") from None
    return list(dict.fromkeys([host, *addresses, "localhost", "127.0.0.1"]))


def _secrets(*principals: str) -> str:
    return "".join(f"{principal} {secrets.token_hex(SECRET_BYTES)}\n" for principal in principals)


def _write(folder: Path, files: dict[str, str]) -> None:
    """Create the folder with all its files, or not at all. Others may enter it, since executors read `ca.pem`."""
    folder.parent.mkdir(0o700, exist_ok=True)
    private = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
    try:
        (draft := private / "draft").mkdir()
        for name, text in files.items():
            (draft / name).write_text(text)
            (draft / name).chmod(0o644 if name in _PUBLIC else 0o600)
        draft.chmod(0o755)
        draft.rename(folder)
    finally:
        remove_tree(private)
    print(f"made {folder}")
