"""Answers /offerd/why: why a framework or a role is not getting offers."""

from offerd.master.state.master import Master
from offerd.model.errors import NotFoundError
from offerd.model.legacy_json import Json
from offerd.wire import ids


def why(master: Master, name: str, request: str | None = None) -> Json:
    """`name` is a framework's ID, the name of frameworks, or a role. `request` names one of a framework's requests."""
    by_id = master.frameworks.get(ids.encode(name))
    frameworks = [by_id] if by_id else [it for it in master.frameworks.values() if it.info.name == name]
    subjects = [
        {"kind": "framework", "id": framework.info.id.value, "name": framework.info.name}
        | master.allocator.why_framework(framework.account, request)
        for framework in frameworks
    ]
    if not by_id and name in master.allocator.role_names():
        subjects.append({"kind": "role", "name": name} | master.allocator.why_role(name))
    if not subjects:
        raise NotFoundError(f"No framework or role is called {name!r}. A role is known once it is used or configured.")
    return {"subjects": subjects}
