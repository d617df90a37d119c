"""Acting as the task's user, so that the kernel decides what a fetch may read and write."""

import contextlib
import os
from collections.abc import Iterator

from offerd.runtime.supervisor.protocol import User


@contextlib.contextmanager
def acting_as(user: User | None) -> Iterator[None]:
    """Only the saved IDs stay root's, and a program that is started meanwhile does not get those."""
    if user is None:
        yield
        return
    uid, gid, groups = user
    own_group, own_groups = os.getegid(), os.getgroups()
    os.setgroups(groups)
    os.setresgid(gid, gid, own_group)
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(own_group, own_group, own_group)
        os.setgroups(own_groups)
