"""Scenarios in few words."""

import json


def value(it):
    if isinstance(it, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {value(each)}" for key, each in it.items()) + " }"
    return "[" + ", ".join(map(value, it)) + "]" if isinstance(it, list) else json.dumps(it)


def toml(agents, *workloads, **top):
    """`agents` is the resources of one, or a list of groups."""
    groups = [{"resources": agents}] if isinstance(agents, str) else agents
    return "".join(f"{key} = {value(it)}\n" for key, it in {**top, "agents": groups, "workloads": [*workloads]}.items())


def work(role="a", **keys):
    return {"role": role, "duration": 10, **keys}


def hungry(role, **keys):
    return work(role, **{"tasks": 1000, "duration": "forever", **keys})


def column(result, key):
    """One figure of each role that has no subroles."""
    roles = result["roles"]
    return [roles[role][key] for role in roles if not any(other.startswith(f"{role}/") for other in roles)]


def worst_waits(result):
    return [wait and wait["worst"] for wait in column(result, "wait")]
