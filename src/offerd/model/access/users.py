"""The users that the registry holds: what each was granted, and how her secret is checked.

The operator client reads these records too, so this module imports no protobuf.
"""

import posixpath
import re
from enum import StrEnum

import msgspec

from offerd.model.errors import InvalidError
from offerd.model.roles import DEFAULT_ROLE, validate_role

SUBTREE = "/%"  # As in Mesos's ACLs, `a/%` stands for every role below `a`.
AGENT_PREFIX = "agent/"  # An agent's own identity is this and its machine's name.
ALL_AGENTS = "agent"  # Agents shared this principal in 0.1.0. In ACLs it also stands for each own identity.
READ_ONLY = ":ro"
SECRET_BYTES = 33  # In hex that is over 64 characters, which `cram_key_of` needs.
MAX_GRANTS = 1000  # The bound on each of a user's lists.

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}")
_ACCOUNT = re.compile(r"[^\s:/]{1,256}")


class UserKind(StrEnum):
    USER = "user"  # Does her own work.
    ADMIN = "admin"
    VIEWER = "viewer"  # Reads the whole state, and no sandbox.
    AGENT = "agent"  # Registers as an agent.


class User(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A user's rights. The first of `roles` and the first of `run_as` are her defaults."""

    name: str
    kind: UserKind = UserKind.USER
    roles: tuple[str, ...] = ()
    run_as: tuple[str, ...] = ()  # The accounts on agents that her tasks may run as.
    manages: tuple[str, ...] = ()  # She may set the quota and the weights of the roles below these.
    host_paths: tuple[str, ...] = ()  # Each may end in `:ro`.
    devices: tuple[str, ...] = ()
    privileged: bool = False
    reserve: bool = False  # Whether she may reserve resources for her roles.
    v0: bool = False  # Whether she may authenticate by CRAM-MD5, as v0 schedulers do.


class Login(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the registry stores of a user. It stays after a revocation, so that her frameworks have no rights."""

    user: User
    digest: bytes = b""
    cram_key: bytes = b""
    version: int = 0  # Grows with each change, and never falls.
    created_at: float = 0.0
    revoked_at: float | None = None
    expires_at: float | None = None


class UserRecord(User, frozen=True, forbid_unknown_fields=False):
    """A user as the master lists her. The times are in seconds since the epoch."""

    created: float | None = None
    revoked: float | None = None


class NewSecret(msgspec.Struct, frozen=True):
    """The master's answer to a change of a user. `secret` is empty unless the change made one."""

    user: UserRecord
    secret: str = ""
    cert: str = ""  # With a secret comes a certificate and its key, if the master asks every caller for one.


class Identity(msgspec.Struct, frozen=True):
    """Whom the master takes a caller for. `user` is None unless the principal is a user of the registry."""

    principal: str | None
    user: UserRecord | None
    restricted: bool  # Whether anything is refused to the caller.

    @property
    def default_role(self) -> str:
        return self.user.roles[0] if self.user and self.user.roles else DEFAULT_ROLE


def record_of(login: Login) -> UserRecord:
    return UserRecord(**msgspec.structs.asdict(login.user), created=login.created_at, revoked=login.revoked_at)


def digest_of(secret: bytes) -> bytes:
    """A fast hash is enough, since the master draws each secret at random, and nobody can guess 264 bits."""
    import hashlib  # Every client imports this module, and few need a hash.

    return hashlib.sha256(secret).digest()


def cram_key_of(secret: bytes) -> bytes:
    """HMAC replaces a key of over 64 bytes by its hash. So this checks CRAM-MD5, and does not reveal the secret."""
    import hashlib

    return hashlib.md5(secret).digest()


def with_defaults(user: User) -> User:
    """An ordinary user without roles is in the default role, and one without accounts runs as her own name."""
    if user.kind is not UserKind.USER:
        return user
    if user.name == "root" and not user.run_as:
        raise InvalidError("The tasks of the user 'root' would run as root. If that is meant, give --run-as root")
    return msgspec.structs.replace(user, roles=user.roles or (DEFAULT_ROLE,), run_as=user.run_as or (user.name,))


def validate_user(user: User) -> None:
    if not _NAME.fullmatch(user.name):
        raise InvalidError(
            f"{user.name[:140]!r} cannot be a user's name. Use up to 128 letters, digits and '_.@-', "
            "and begin with a letter or a digit"
        )
    if user.kind is UserKind.AGENT:
        raise InvalidError("An agent gets its identity by joining the cluster, and cannot be added as a user")
    granted = {name: value for name, value in msgspec.structs.asdict(user).items() if value}
    if useless := granted.keys() - _FIELDS_OF.get(user.kind, granted.keys()):
        raise InvalidError(f"A user of the kind '{user.kind}' has no use for '{min(useless)}'; leave it out")
    if any(isinstance(value, tuple) and len(value) > MAX_GRANTS for value in granted.values()):
        raise InvalidError(f"Each of a user's lists may have at most {MAX_GRANTS} entries")
    _validate_roles(user)
    for account in user.run_as:
        if not (_ACCOUNT.fullmatch(account) and account.isprintable()):
            raise InvalidError(f"{account[:300]!r} is not the name of an account")
    for path in (*(it.removesuffix(READ_ONLY) for it in user.host_paths), *user.devices):
        if not path.startswith("/") or path != posixpath.normpath(path) or ":" in path:
            raise InvalidError(f"{path!r} must be an absolute path without '..', ':' or a slash at its end")


_FIELDS_OF = {UserKind.VIEWER: {"name", "kind"}, UserKind.ADMIN: {"name", "kind", "roles", "run_as", "v0"}}


def _validate_roles(user: User) -> None:
    for role in (*user.roles, *user.manages):
        validate_role(role)
    if user.roles and user.roles[0].endswith(SUBTREE):
        raise InvalidError(f"The first role is the user's default, so it must be one role, and not '{user.roles[0]}'")
    for role in user.manages:
        if role == DEFAULT_ROLE or role.endswith(SUBTREE):
            raise InvalidError(f"'{role}' cannot be managed. Name the role at the top of the subtree, such as 'ml'")
