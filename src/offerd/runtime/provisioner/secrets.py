"""Resolves a task's secrets, from the agent's directory of secrets or with the operator's program.

Neither the agent nor the supervisor ever holds a resolved secret. It is written only to the launch's scratch directory,
which only the agent's user can enter, and which is removed when the task ends. No error has any part of a secret.
"""

import contextlib
import json
import os
import stat
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from offerd.runtime.provisioner.request import ProvisionError, ProvisionRequest, Secret, SecretFile, SecretRequest
from offerd.runtime.supervisor.protocol import MEGABYTE, VARIABLES_FILE
from offerd.runtime.supervisor.system import linux

MAX_BYTES = MEGABYTE
MAX_VARIABLE_BYTES = 100_000  # The kernel takes 128 KB for a variable and its name.
RESOLVER_SECONDS = 60


def provide(request: ProvisionRequest, wanted: SecretRequest, scratch: Path) -> None:
    """Write the files, and hand the variables and the login to whatever starts the task."""
    variables = {name: _text(wanted, secret, f"the variable {name}") for name, secret in wanted.variables.items()}
    if request.environment:
        request.environment.variables |= variables
    if request.engine:
        request.engine.environment |= variables
    elif variables:
        _write(scratch / VARIABLES_FILE, json.dumps(variables).encode(), 0o600)
    if wanted.login and request.engine and request.engine.image:
        request.engine.image.docker_config = _text(wanted, wanted.login, "the image's login")
    for file in wanted.files:
        _write(Path(file.path), _content(wanted, file.secret), 0o600 if file.is_writable else 0o400)
        if request.user:
            os.chown(file.path, *request.user[:2])
        _link(request, file)


def _write(path: Path, content: bytes, mode: int) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def _link(request: ProvisionRequest, file: SecretFile) -> None:
    if file.link:
        with linux.opened([*request.sandbox, *file.link[:-1]], create=True) as directory:
            with contextlib.suppress(FileNotFoundError):  # A mount would hide a fetched file too.
                os.unlink(file.link[-1], dir_fd=directory)
            os.symlink(file.path, file.link[-1], dir_fd=directory)


def _text(wanted: SecretRequest, secret: Secret, use: str) -> str:
    """`echo` and editors end a file with a line break, which is no part of the secret."""
    content = _content(wanted, secret)
    if b"\0" not in content and len(content) <= MAX_VARIABLE_BYTES:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    allowed = f"up to {MAX_VARIABLE_BYTES:,} bytes of UTF-8 without NUL"
    raise ProvisionError(f"the secret {secret.name!r} cannot be {use}, which takes {allowed}")


def _content(wanted: SecretRequest, secret: Secret) -> bytes:
    if secret.value is not None:
        return secret.value
    try:
        names = _names(secret)
        if wanted.settings.resolver:
            return _from_resolver(wanted, "/".join(names), secret.key)
        return _from_directory(wanted, names, secret.key)
    except (ProvisionError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        key = f" with the key {secret.key!r}" if secret.key else ""
        raise ProvisionError(f"cannot resolve the secret {secret.name!r}{key}: {cause}") from None


def _names(secret: Secret) -> list[str]:
    """Mesos's own examples of names begin with a slash."""
    names = secret.name.removeprefix("/").split("/")
    if {"", ".", ".."} & {*names} or not (secret.name + secret.key).isprintable():
        raise ProvisionError("a name is a path such as db/password, without '.', '..' or control characters")
    if secret.key in (".", "..") or "/" in secret.key:
        raise ProvisionError("a key is one name, without '/'")
    return names


def _from_resolver(wanted: SecretRequest, name: str, key: str) -> bytes:
    """What the program says on stderr is dropped, since it may have a secret in it."""
    variables = {f"TASK_{kind.upper()}": owner for kind, owner in wanted.owners.items()}
    try:
        answer = subprocess.run(
            [wanted.settings.resolver],
            env=os.environ | variables | {"SECRET_NAME": name, "SECRET_KEY": key},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=RESOLVER_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ProvisionError(f"the agent's --secret_resolver took over {RESOLVER_SECONDS} s") from None
    except (OSError, ValueError) as error:
        raise ProvisionError(f"the agent's --secret_resolver cannot be run: {error}") from None
    if answer.returncode:
        raise ProvisionError(f"the agent's --secret_resolver ended with the status {answer.returncode}")
    return _bounded(answer.stdout)


def _from_directory(wanted: SecretRequest, names: list[str], key: str) -> bytes:
    """A key is a file in the secret's directory, or a member of the JSON object in its file."""
    scopes = list(_scopes(wanted.owners))
    for scope in (Path(wanted.settings.directory, it) for it in scopes):
        path = scope.joinpath(*names)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if key and path.is_dir():
                return _read(path / key, scope)
            return _member(_read(path, scope), key) if key else _read(path, scope)
    raise ProvisionError(f"the agent's --secrets_dir has it in none of {', '.join(scopes)}")


def _scopes(owners: Mapping[str, str]) -> Iterator[str]:
    """Each owner is one name, or the role `a` could ask for `b/secret` and get that of the role `a/b`."""
    for kind, owner in owners.items():
        if owner not in ("", ".", "..") and "\0" not in owner:
            yield f"{kind}s/{owner.replace('%', '%25').replace('/', '%2F')}"
    yield "shared"


def _read(path: Path, scope: Path) -> bytes:
    """The kernel is asked where the opened file is, so it does not matter who may make links in the directory."""
    with linux.closing(os.open(path, os.O_PATH)) as found:
        if not Path(f"/proc/self/fd/{found}").readlink().is_relative_to(scope.resolve()):
            raise ProvisionError("it is a link that leads out of its owner's directory")
        if not stat.S_ISREG(os.fstat(found).st_mode):
            raise ProvisionError("it is not a file; for a directory, give a key")
        with os.fdopen(linux.reopen(found), "rb") as file:
            return _bounded(file.read(MAX_BYTES + 1))


def _member(content: bytes, key: str) -> bytes:
    try:
        value = json.loads(content)[key]
        return (value if isinstance(value, str) else json.dumps(value)).encode()
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ProvisionError("it is not a JSON object with that key") from None


def _bounded(content: bytes) -> bytes:
    if len(content) > MAX_BYTES:
        raise ProvisionError(f"it has over {MAX_BYTES // MEGABYTE}MB")
    return content
