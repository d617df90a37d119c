"""`offerd invite` and `offerd join`: how a new machine gets its folder of certificates and secrets from the master."""

import argparse
import asyncio
import os
import sys
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from pathlib import Path

import msgspec

from offerd.cli.operating import operate
from offerd.cli.options import Parser, checked
from offerd.cli.setup.security_folder import agent_secrets, aliases, file_errors, hosts, write_folder
from offerd.client.connection.config import ClientConfig
from offerd.client.connection.http import JSON, Http, UnreachableError
from offerd.client.connection.login import Login, master_url
from offerd.client.operator.operator import Operator
from offerd.model.access.agent_logins import Application, Invitation, Invited, Joined
from offerd.model.errors import InvalidError
from offerd.model.parsers import positive_duration
from offerd.net.auth.certificates import key_pem, new_key, public_key_pem
from offerd.store.zookeeper.address import is_zk

_PREFIX = "offerd-join-1."


class _Token(msgspec.Struct, array_like=True):
    """It holds the CA, so that the new machine can tell the true master from the start."""

    hosts: list[str]
    secret: str
    masters: list[str]
    ca: str
    cert: str = ""


def invite(arguments: Sequence[str]) -> None:
    parser = Parser("invite", epilog="On that machine, give the token to 'offerd join'.")
    parser.add_argument("host", metavar="HOST", type=checked(_host), help="the machine's name or address")
    words = "how long the token is good (default: %(default)s)"
    parser.add_argument("--ttl", type=checked(positive_duration), default="1h", metavar="TIME", help=words)
    parser.add_master()
    operate(parser.parse_args(arguments), _invite)


def join(arguments: Sequence[str]) -> None:
    parser = Parser("join", epilog="Start the agent with --security_dir=DIR.")
    parser.add_argument("token", metavar="TOKEN", help="what 'offerd invite' printed, or - to read it from stdin")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the folder to write, or to renew")
    options = parser.parse_args(arguments)
    token, folder = _decode(sys.stdin.read() if options.token == "-" else options.token), options.out
    with file_errors():
        _check_folder(folder)  # First, since the token is good only once.
        key = new_key()
        joined = asyncio.run(_apply(token, Application(token.hosts, token.secret, public_key_pem(key))))
        own = agent_secrets(joined.principal, joined.secret)
        files = {name: text for name, text in own.items() if name == "credential" or not (folder / name).exists()}
        write_folder(folder, {"ca.pem": token.ca, "key.pem": key_pem(key), "cert.pem": joined.certificate} | files)


async def _invite(operator: Operator, options: argparse.Namespace) -> None:
    await operator.require_offerd("gives no tokens for joining")
    url, invitation = await operator.leader.url(), Invitation(aliases(options.host), options.ttl)
    answer = await operator.http.fetch(url / "offerd/invite", msgspec.json.encode(invitation), JSON)
    invited = msgspec.json.decode(answer, type=Invited)
    masters = [url, *(master_url(it, url.scheme) for it in operator.login.config.masters if not is_zk(it))]
    token = _Token(invitation.hosts, invited.secret, list(dict.fromkeys(map(str, masters))), invited.ca, invited.cert)
    print(_PREFIX + urlsafe_b64encode(zlib.compress(msgspec.json.encode(token))).decode().rstrip("="))


async def _apply(token: _Token, application: Application) -> Joined:
    failure: Exception = InvalidError("The token names no master. Ask for another.")
    async with Http("master", Login(ClientConfig(ca=token.ca, cert=token.cert), "https")) as http:
        for master in token.masters:
            try:
                answer = await http.fetch(master_url(master) / "offerd/join", msgspec.json.encode(application), JSON)
                return msgspec.json.decode(answer, type=Joined)
            except UnreachableError as error:
                failure = error
    raise failure


def _check_folder(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if folder.exists() and any(folder.iterdir()) and not (folder / "credential").exists():
        raise InvalidError(f"{folder} is not an agent's folder, and is not empty. Give another --out.")
    if not os.access(place := folder if folder.exists() else folder.parent, os.W_OK):
        raise InvalidError(f"Cannot write in {place}. Give another --out.")


def _decode(text: str) -> _Token:
    try:
        packed = urlsafe_b64decode("".join(text.lstrip("\ufeff").split()).removeprefix(_PREFIX) + "==")
        return msgspec.json.decode(zlib.decompress(packed), type=_Token)
    except (ValueError, zlib.error, msgspec.DecodeError):
        raise InvalidError(f"This is not a whole token of 'offerd invite', which starts with {_PREFIX}") from None


def _host(text: str) -> str:
    host, *others = hosts(text)
    if others:
        raise ValueError("expected one machine")
    return host
