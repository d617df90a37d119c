"""Adds, changes and revokes users. Each change holds at once, and its caller answers once it is durable."""

from functools import partial

from msgspec.structs import replace

from offerd.master.frameworks.subscription import dismiss, reauthorize
from offerd.master.state.master import Master
from offerd.master.validation.frameworks import check_role
from offerd.model.access.users import (
    AGENT_PREFIX,
    SUBTREE,
    Login,
    User,
    UserKind,
    cram_key_of,
    digest_of,
    validate_user,
    with_defaults,
)
from offerd.model.errors import ConflictError, InvalidError, NotFoundError

MAX_USERS = 100_000


def add_user(master: Master, user: User, secret: str) -> Login:
    """Add a user. A revoked user's name may be given again, and its new holder then owns the earlier one's work."""
    user = _checked(master, user)
    if master.evaluator.user(user.name):
        raise ConflictError(f"There is a user '{user.name}' already. Change that user with 'offerd user set'")
    if user.name in master.evaluator.credentials:
        raise ConflictError(f"'{user.name}' is a principal in the master's --credentials. Choose another name")
    if len(master.evaluator.logins) >= MAX_USERS and user.name not in master.evaluator.logins:
        raise ConflictError(f"The registry holds {MAX_USERS} users, with the revoked ones, and can take no more")
    return store_login(master, _with_secret(Login(user, created_at=master.clock.time()), secret))


def change_user(master: Master, user: User, secret: str = "") -> Login:
    """Replace a user's rights and, if one is given, her secret."""
    login = login_of(master, user.name)
    if user.v0 and not (login.user.v0 or secret):
        raise InvalidError("--v0 needs --new-secret too, since the master does not have the user's present secret")
    login = replace(login, user=_checked(master, user), cram_key=login.cram_key if user.v0 else b"")
    return store_login(master, _with_secret(login, secret) if secret else login)


def revoke_user(master: Master, name: str) -> Login:
    """Revoke a user. An agent's identity is recorded only at its first use, and may be revoked before that."""
    now = master.clock.time()
    if name.startswith(AGENT_PREFIX) and name not in master.evaluator.logins:
        return store_login(master, Login(User(name, UserKind.AGENT), created_at=now, revoked_at=now))
    if (known := master.evaluator.logins.get(name)) and known.revoked_at is not None:
        return known
    return store_login(master, replace(login_of(master, name), digest=b"", cram_key=b"", revoked_at=now))


def login_of(master: Master, name: str) -> Login:
    if master.evaluator.user(name):
        return master.evaluator.logins[name]
    if name in master.evaluator.credentials:
        raise ConflictError(f"'{name}' is a principal in the master's --credentials, and no user. Edit that file")
    raise NotFoundError(f"There is no user {name[:140]!r}. See 'offerd user list'")


def store_login(master: Master, login: Login) -> Login:
    """Store a new or changed login under its next version, and apply it to what its user is doing."""
    name = login.user.name
    earlier = master.evaluator.logins.get(name)
    login = replace(login, version=earlier.version + 1 if earlier else 0)
    master.registry.logins.put(login)
    master.evaluator.put(login)
    if login.user.kind is not UserKind.AGENT:
        master.subscribers.close_those_of(name)  # Each was filtered by the rights that she had.
        for framework in [it for it in master.frameworks.values() if it.info.principal == name]:
            reauthorize(master, framework)
            if earlier and (login.cram_key != earlier.cram_key if framework.pid else login.digest != earlier.digest):
                dismiss(master, framework, f"The secret with which '{name}' subscribed is no longer valid")
    for watcher in master.user_watchers:
        master.store.when_durable(partial(watcher, login))
    return login


def _checked(master: Master, user: User) -> User:
    validate_user(user := with_defaults(user))
    for role in user.roles:
        if not role.endswith(SUBTREE):
            check_role(role, master.settings)
    return user


def _with_secret(login: Login, secret: str) -> Login:
    cram_key = cram_key_of(secret.encode()) if login.user.v0 else b""
    return replace(login, digest=digest_of(secret.encode()), cram_key=cram_key)
