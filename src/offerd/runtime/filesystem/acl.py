"""Letting single users into a directory that is closed to others, with a POSIX access control list."""

import errno
import os
import struct
from collections.abc import Collection
from pathlib import Path

# The format is that of <linux/posix_acl_xattr.h>: a version, then a tag, rights and an ID for each entry, in order.
_ATTRIBUTE = "system.posix_acl_access"
_HEADER, _ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
_OWNER, _USER, _OWNING_GROUP, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x08, 0x10, 0x20
_NO_ID = 0xFFFFFFFF
_ALL_RIGHTS = 0o7


def allow_users(directory: str | Path, users: Collection[int]) -> bool:
    """Give exactly these users the rights that the mode gives the group. Returns False without ACL support.

    Entries of other kinds, such as one that lets a backup read, stay.
    """
    mode = Path(directory).stat().st_mode
    group = mode >> 3 & _ALL_RIGHTS
    try:
        before = list(_ENTRY.iter_unpack(os.getxattr(directory, _ATTRIBUTE)[len(_HEADER) :]))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        before = []
    if {uid for tag, rights, uid in before if (tag, rights) == (_USER, _ALL_RIGHTS)} == set(users):
        return True
    named = {(tag, who): rights for tag, rights, who in before if tag in (_USER, _GROUP)}
    named = {who: rights for who, rights in named.items() if (who[0], rights) != (_USER, _ALL_RIGHTS)}
    entries = named | {(_USER, uid): _ALL_RIGHTS for uid in users}
    if entries:
        entries[_MASK, _NO_ID] = group
    entries[_OWNER, _NO_ID], entries[_OTHERS, _NO_ID] = mode >> 6 & _ALL_RIGHTS, mode & _ALL_RIGHTS
    entries[_OWNING_GROUP, _NO_ID] = group
    packed = b"".join(_ENTRY.pack(tag, rights, who) for (tag, who), rights in sorted(entries.items()))
    try:
        os.setxattr(directory, _ATTRIBUTE, _HEADER + packed)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return False
    return True
