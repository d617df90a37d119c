"""The credentials and TLS settings for one cluster, and which addresses may be sent them."""

import os
import ssl
from base64 import b64encode
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from yarl import URL

from offerd.client.connection.config import DEFAULT_PORT, ClientConfig, from_environment, read_config
from offerd.model.errors import InvalidError
from offerd.store.flag_files import describe_file
from offerd.store.zookeeper.address import is_zk, without_credentials


def master_url(master: str, scheme: str = "http") -> URL:
    """Parse `host`, `host:port`, `master@host:port` or a URL."""
    text = master.strip().removeprefix("master@")
    try:
        url = URL(text if "://" in text else f"{scheme}://{text}")
        if url.scheme not in ("http", "https") or not url.host or url.explicit_port == 0:
            raise ValueError(text)
        return url.origin().with_port(DEFAULT_PORT if url.explicit_port is None and "://" not in text else url.port)
    except ValueError:
        shown = without_credentials(master)
        raise InvalidError(f"{shown!r} is not a master's address. Write host:port, or a URL.") from None


@dataclass(frozen=True)
class Login:
    """Who the caller is to one cluster, and how she speaks to it."""

    config: ClientConfig = field(default_factory=ClientConfig)
    scheme: str = "http"  # Used for an address that names no scheme.
    master: str | None = field(default=None, compare=False, repr=False)  # Who is asked for tokens for agents.

    @classmethod
    def find(cls, master: str) -> "Login":
        """The login for this master.

        The file applies to the masters that it lists. The variables apply to $OFFERD_MASTER, or to any if that is
        unset.
        """
        config, identity = read_config(), _identity(master)
        listed = [it for it in config.masters if _identity(it) == identity]
        config = config if listed else ClientConfig()
        if _identity(os.environ.get("OFFERD_MASTER") or master) == identity:
            given = from_environment()
            if "secret" in given:
                given.setdefault("agent_secret", "")
            config = replace(config, **given)
        if bool(config.principal) != bool(config.secret):
            raise InvalidError("A principal and a secret go together. Set both OFFERD_PRINCIPAL and OFFERD_SECRET.")
        has_tls = config.has_ca or any(it.strip().lower().startswith("https://") for it in (master, *listed))
        return cls(config, "https" if has_tls else "http", master)

    def headers(self, url: URL, is_agent: bool = False) -> dict[str, str]:
        """The Authorization header, if any. A cluster that has TLS is never sent it over plain HTTP."""
        config = self.config
        if not config.principal or (self.scheme, url.scheme) == ("https", "http"):
            return {}
        secret = (is_agent and config.agent_secret) or config.secret
        return {"Authorization": "Basic " + b64encode(f"{config.principal}:{secret}".encode()).decode()}

    def is_trusted(self, url: URL) -> bool:
        """Whether an address that a master redirects to is known to belong to the cluster."""
        is_certified = url.scheme == "https" and self.config.has_ca
        return is_certified or f"{url.host}:{url.port}" in map(_identity, self.config.masters)

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        """The TLS context, or None to use the machine's CAs."""
        config = self.config
        if not (config.has_ca or config.cert_file or config.cert):
            return None
        try:
            context = ssl.create_default_context(cafile=config.ca_file or None, cadata=config.ca or None)
            if config.cert_file:
                context.load_cert_chain(config.cert_file, config.key_file or None)
            elif config.cert:
                _load_certificate(context, config.cert)
        except (OSError, TypeError) as error:  # `ssl` raises TypeError for a `ca` that is not ASCII.
            given = {"ca_file": config.ca_file, "cert_file": config.cert_file, "key_file": config.key_file}
            files = ", ".join(describe_file(name, Path(value).absolute()) for name, value in given.items() if value)
            cause = getattr(error, "strerror", None) or "it is not a certificate in PEM"
            raise InvalidError(f"Cannot use {files or 'the ca or the cert in config.toml'} for TLS: {cause}.") from None
        return context


def _load_certificate(context: ssl.SSLContext, pem: str) -> None:
    """`ssl` takes a key only from a file. Only its owner can read this one."""
    import tempfile

    with tempfile.NamedTemporaryFile("w") as file:
        print(pem, file=file, flush=True)
        context.load_cert_chain(file.name)


def _identity(master: str) -> str:
    """A form in which addresses can be compared. A bad one does not raise, since it may be another cluster's."""
    if is_zk(master):
        return master.strip().partition("://")[2].rpartition("@")[2].partition("?")[0]
    try:
        url = master_url(master)
    except InvalidError:
        return master
    return f"{url.host}:{url.port}"
