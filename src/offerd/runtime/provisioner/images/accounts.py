"""Users and groups by the image's own /etc/passwd and /etc/group, as Docker finds them."""

from collections.abc import Sequence

from offerd.runtime.provisioner.images import files
from offerd.runtime.provisioner.request import ProvisionError
from offerd.runtime.supervisor.protocol import User

MAX_FILE_BYTES = 8 << 20
MAX_ID = (1 << 31) - 1


class Accounts:
    def __init__(self, root: str) -> None:
        self._users = [it for it in _entries(root, "/etc/passwd") if _is_id(it[3])]
        self._groups = _entries(root, "/etc/group")

    def resolve(self, text: str, more_groups: Sequence[str] = ()) -> User:
        """`text` is USER[:GROUP], each a name or a number, or empty for root. Raises `ProvisionError`."""
        user, _, group = text.partition(":")
        uid = _id_of(user or "0", self._users, "user")
        name, _, _, gid = next((it[:4] for it in self._users if user == it[0]), None) or self._entry_of(uid)
        groups = [int(it[2]) for it in self._groups if name and not group and name in it[3].split(",")]
        groups += [_id_of(it, self._groups, "group") for it in more_groups]
        return uid, _id_of(group or gid, self._groups, "group"), groups

    def name_of(self, uid: int) -> str:
        return self._entry_of(uid)[0]

    def _entry_of(self, uid: int) -> list[str]:
        return next((it[:4] for it in self._users if int(it[2]) == uid), ["", "", "", "0"])


def _entries(root: str, path: str) -> list[list[str]]:
    lines = (files.read(root, path, MAX_FILE_BYTES) or b"").decode(errors="replace").splitlines()
    return [fields for line in lines if len(fields := line.strip().split(":")) > 3 and _is_id(fields[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= len(str(MAX_ID)) and int(text) <= MAX_ID


def _id_of(text: str, entries: list[list[str]], kind: str) -> int:
    if _is_id(text):
        return int(text)
    if found := next((it for it in entries if it[0] == text), None):
        return int(found[2])
    if text == "root":  # An image that is built from nothing has neither file.
        return 0
    raise ProvisionError(f"the image has no {kind} {text[:100]!r}")
