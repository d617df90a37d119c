"""Requests that are sound enough to reach the evaluator."""

import json
from urllib.parse import urlencode

from harness.messages import cpus, disk, dynamic, ident, static, volume


def samples(cluster, principal):
    """The payloads, by the name of the call."""
    stored = volume(cluster.victim, 8, static("db"))
    stored["disk"]["persistence"]["principal"] = principal
    reserved, on_agent = [cpus(0.1, dynamic("db", principal=principal))], {"agent_id": ident(cluster.agent.id)}
    path, container = "/frameworks/f/executors/e/runs/r/stdout", {"container_id": ident("c") | {"parent": ident("p")}}
    return {
        "SET_LOGGING_LEVEL": {"level": 0, "duration": {"nanoseconds": 1}},
        "LIST_FILES": {"path": path},
        "READ_FILE": {"path": path, "offset": 0},
        "UPDATE_WEIGHTS": {"weight_infos": [{"role": "db", "weight": 2}]},
        "UPDATE_QUOTA": {"quota_configs": [{"role": "db"}]},
        "SET_QUOTA": {"quota_request": {"role": "db"}},
        "REMOVE_QUOTA": {"role": "db"},
        "RESERVE_RESOURCES": on_agent | {"resources": reserved},
        "UNRESERVE_RESOURCES": on_agent | {"resources": reserved},
        "CREATE_VOLUMES": on_agent | {"volumes": [stored]},
        "DESTROY_VOLUMES": on_agent | {"volumes": [stored]},
        "GROW_VOLUME": on_agent | {"volume": stored, "addition": disk(1000, static("db"))},
        "SHRINK_VOLUME": on_agent | {"volume": stored, "subtract": {"value": 1}},
        "UPDATE_MAINTENANCE_SCHEDULE": {"schedule": {}},
        "ATTACH_CONTAINER_INPUT": container | {"type": "CONTAINER_ID"},
        "ADD_RESOURCE_PROVIDER_CONFIG": {"info": {"type": "t", "name": "n"}},
        "UPDATE_RESOURCE_PROVIDER_CONFIG": {"info": {"type": "t", "name": "n"}},
        "REMOVE_RESOURCE_PROVIDER_CONFIG": {"type": "t", "name": "n"},
        "MARK_RESOURCE_PROVIDER_GONE": {"resource_provider_id": ident("r")},
        "others": container | {"agent_id": ident("no-such-agent"), "framework_id": ident(cluster.victim)},
    }


def request_for(route, payloads):
    method, _, path = route.rpartition(" ")

    def form(name):
        fields = payloads[name]
        listed = {key: json.dumps(value) for key, value in fields.items()}
        return urlencode(listed | {"slaveId": fields["agent_id"]["value"]}).encode()

    bodies = {
        "PUT /weights": payloads["UPDATE_WEIGHTS"]["weight_infos"],
        "POST /quota": {"role": "db"},
        "POST /offerd/log-sizes": [payloads["LIST_FILES"]["path"]],
        "POST /teardown": urlencode({"frameworkId": payloads["others"]["framework_id"]["value"]}).encode(),
        "POST /offerd/kill": f"frameworkId={payloads['others']['framework_id']['value']}&taskId=t".encode(),
        "POST /reserve": form("RESERVE_RESOURCES"),
        "POST /unreserve": form("UNRESERVE_RESOURCES"),
        "POST /create-volumes": form("CREATE_VOLUMES"),
        "POST /destroy-volumes": form("DESTROY_VOLUMES"),
        "POST /api/v1/executor": {"type": "HEARTBEAT", "framework_id": ident("f"), "executor_id": ident("e")},
    }
    return method or "GET", f"{path}?path={payloads['LIST_FILES']['path']}", bodies.get(route, b"")
