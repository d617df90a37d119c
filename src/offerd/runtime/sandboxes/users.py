"""Which user a task runs as."""

import os
import pwd
from typing import NamedTuple

from offerd.agent.host import HostError


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]


def account_for(user: str | None) -> Account | None:
    """The account to switch to, or None where the agent's own will do."""
    if user is None:
        return None
    try:
        entry = pwd.getpwnam(user)
    except (KeyError, ValueError):
        raise HostError(
            f"the user '{user}' does not exist on this agent; create it, or start the agent with --no-switch_user"
        ) from None
    if entry.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise HostError(
            f"the agent is not root, so it cannot run tasks as '{user}'; start it as root, or with --no-switch_user"
        )
    return Account(entry.pw_uid, entry.pw_gid, os.getgrouplist(user, entry.pw_gid))
