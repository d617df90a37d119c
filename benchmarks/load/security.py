"""What `--secure` adds: TLS, a credential for agents, a user for each framework, and ACLs that deny by default."""

import hmac
import json
import secrets
import ssl
from base64 import b64encode
from pathlib import Path

from offerd.net.auth.certificates import Authority, key_pem, new_key

PRINCIPAL = "load"
_SWITCHES = ("agents", "frameworks", "http_frameworks", "http_readonly", "http_readwrite")
_OBJECTS = {
    "register_agents": "agents",
    **dict.fromkeys(("update_weights", "update_quotas", "view_roles"), "roles"),
    **dict.fromkeys(("view_frameworks", "view_tasks", "view_executors", "manage_users"), "users"),
}


def basic(principal: str, secret: str) -> str:
    return "Basic " + b64encode(f"{principal}:{secret}".encode()).decode()


class Security:
    def __init__(self, folder: Path) -> None:
        self._folder, self._ca, self._secret = folder, Authority.of(new_key()), secrets.token_hex()
        self.authorization = basic(PRINCIPAL, self._secret)
        self.client = ssl.create_default_context(cadata=self._ca.pem)
        own = {"principals": {"values": [PRINCIPAL]}}
        acls = {action: [own | {name: {"type": "ANY"}}] for action, name in _OBJECTS.items()}
        acls |= {"permissive": False}
        identity = self._identity(["127.0.0.1"])
        self.flags = [
            *(f"--authenticate_{name}" for name in _SWITCHES),
            f"--credentials={self._file('credentials', f'{PRINCIPAL} {self._secret}')}",
            f"--acls={json.dumps(acls)}",
            f"--tls_ca_file={self._file('ca.pem', self._ca.pem)}",
            f"--tls_cert_file={identity}",
            f"--tls_key_file={identity}",
        ]

    def server(self, host: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._identity([host], "agent.pem"))
        return context

    def answer(self, challenge: bytes) -> bytes:
        return f"{PRINCIPAL} {hmac.digest(self._secret.encode(), challenge, 'md5').hex()}".encode()

    def _identity(self, hosts: list[str], name: str = "master.pem") -> Path:
        key = new_key()
        return self._file(name, self._ca.issue(name, hosts, key.public_key()) + key_pem(key))

    def _file(self, name: str, text: str) -> Path:
        (self._folder / name).touch(0o600)
        (self._folder / name).write_text(text)
        return self._folder / name
