"""Parsers for the flags that say who may do what. They import late, so that `--help` is quick."""

import json
import pwd
import re
from typing import TYPE_CHECKING

from offerd.model.parsers import names
from offerd.store.flag_files import path, read_text

if TYPE_CHECKING:
    from offerd.model.access.acls import Acls
    from offerd.wire.proto.mesos_pb2 import RateLimits


def acl_rules(text: str) -> "Acls":
    from offerd.model.access.acls import parse_acls

    return parse_acls(_json_text(text))


def rate_limit_rules(text: str) -> "RateLimits":
    from offerd.model.access.rate_limits import parse_rate_limits

    return parse_rate_limits(_json_text(text))


def disabled_endpoints(text: str) -> frozenset[str]:
    """The paths, without the name of the daemon's process in front."""
    match json.loads(_json_text(text)):
        case {"disabled_endpoints": {"paths": list(paths)}} if all(isinstance(it, str) for it in paths):
            bare = (re.sub(r"^(master|slave\(1\))/", "", it.strip("/")) for it in paths)
            return frozenset(f"/{it.removesuffix('.json')}" for it in bare)
    raise ValueError('expected {"disabled_endpoints": {"paths": ["/files/browse"]}}')


def user_ids(text: str) -> frozenset[int]:
    return frozenset(map(_user_id, names(text)))


def _user_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise ValueError(f"there is no user '{name}' on this machine") from None


def _json_text(text: str) -> str:
    """As in Mesos, an absolute path stands for what the file holds."""
    return read_text(path(text)) if text.startswith("/") else text
