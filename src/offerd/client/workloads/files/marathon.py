"""Marathon's apps and groups, as the settings of services."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from math import ceil, floor
from typing import Any, NamedTuple, TypedDict

from offerd.client.jobs.container import BRIDGE_NETWORK, NO_NETWORK
from offerd.client.workloads.files import translation
from offerd.client.workloads.files.translation import Fields, Table

VOLUME_ROLE = "marathon"  # A persistent volume is reserved for a role, and Marathon had that from its own flags.
NEVER = 2**31 - 1  # The failures of a check after which an instance is killed, where Marathon's 0 means never.
MAX_LABEL_VARIABLE = 512

_PROTOCOLS = ("HTTP", "HTTPS", "TCP", "COMMAND", "MESOS_HTTP", "MESOS_HTTPS", "MESOS_TCP")
_REPORTED = (
    *("version", "versionInfo", "deployments", "tasks", "tasksHealthy", "tasksRunning", "tasksStaged"),
    *("tasksUnhealthy", "taskStats", "lastTaskFailure", "readinessCheckResults"),
)
_NO_PODS = "An instance of a service is one container, so a pod cannot be read. Define an app for each container."
_NO_ORDER = "Services start together. One that needs another must wait for it, or fail until it is up."
_NO_SERVICE_PORTS = "There are no service ports. Find the instances with 'offerd endpoints', or through Traefik."


class _Secret(TypedDict):
    source: str


class _Port(NamedTuple):
    """One of an app's ports, in the order of its $PORT0, $PORT1 and so on."""

    name: str
    declared: int  # The number in its $PORT_n, or 0.
    fixed: int  # What $PORTn is, or 0 if that is whichever port of the agent the instance gets.
    checked: int  # Where a check finds it, or 0 if that is not known before the launch.


def services(fields: Fields, parent: str = "/") -> Iterator[tuple[str, Table]]:
    """Each service of an app, of a group, or of what Marathon's API answers about either."""
    whole_id = posixpath.normpath(posixpath.join(parent, fields.get("id", "")))
    if "containers" in fields or fields.get("pods", []):
        raise fields.mistake("containers" if "containers" in fields else "pods", _NO_PODS)
    if any(name in fields for name in ("app", "apps", "groups")):
        fields.path = (whole_id,)
        fields.ignore("dependencies", _NO_ORDER)
        fields.skip("version")
        for inner in (*[fields.part("app")] * ("app" in fields), *fields.parts("apps"), *fields.parts("groups")):
            yield from services(inner, whole_id)
    elif "id" not in fields:
        raise fields.mistake("id", "An app needs an 'id'.")
    else:
        fields.path = (whole_id,)
        yield translation.name_for(whole_id), _service(fields, whole_id)
    fields.finish()


def _service(app: Fields, whole_id: str) -> Table:
    container = app.part("container")
    docker = container.part("docker")
    table: Table = {"command": [], "count": app.get("instances", 1)}
    table |= {"cpus": app.get("cpus", 1.0), "mem": app.get("mem", 128.0)}
    table |= {"disk": app.get("disk", 0.0), "gpus": app.get("gpus", 0), "role": app.get("role", "")}
    table |= {"image": docker.get("image", ""), "pull": docker.get("forcePullImage", False)}
    line, arguments, options = app.get("cmd", ""), app.get("args", [], list[str]), translation.docker_options(docker)
    is_docker = container.choice("type", "DOCKER", "MESOS") == "DOCKER"
    if table["image"] and (is_docker or options or arguments):  # Either kind passes `args` to the image's ENTRYPOINT.
        table["docker"] = options
    if line and arguments:
        raise app.mistake("args", "An app has either 'cmd' or 'args'.")
    table["command"] = translation.in_shell(line, table) if line else arguments
    table |= {"fetch": translation.uris(app), "grace_period": app.get("taskKillGracePeriodSeconds", 0.0)}
    table |= translation.placement(app) | _accepted_roles(app, table["role"]) | _update(app, table["count"])
    ports = _network(app, container, docker, table)
    secrets = {name: it["source"].strip("/") for name, it in app.get("secrets", {}, dict[str, _Secret]).items()}
    _volumes(container, secrets, table)
    _environment(app, whole_id, ports, secrets, table)
    _labels(app, table)
    table["health"] = _health(app, ports)
    _name_the_rest(app)
    return table


def _name_the_rest(app: Fields) -> None:
    app.skip(*_REPORTED, "residency")  # An instance with a volume always waits for its agent.
    app.ignore("user", translation.RUNS_AS_SUBMITTER)
    app.ignore("dependencies", _NO_ORDER)
    app.ignore("readinessChecks", "An instance is ready once its `health` check has passed for `min_healthy`.")
    app.ignore("executor", "A service runs its command, with no executor of its own.", "//cmd")
    app.ignore("killSelection", "Scaling down stops the instances with the highest indexes.", "YOUNGEST_FIRST")
    app.ignore("unreachableStrategy", "An instance is replaced once its agent is unreachable, unless it has a volume.")
    for name, *usual in (("backoffSeconds", 1), ("backoffFactor", 1.15), ("maxLaunchDelaySeconds", 300, 3600)):
        app.ignore(str(name), "The wait before a restart doubles, up to a minute.", *usual)


def _accepted_roles(app: Fields, role: str) -> Table:
    accepted = set(app.get("acceptedResourceRoles", [], list[str]))
    if accepted - {"*", role}:
        app.note("acceptedResourceRoles", "A service uses what is unreserved, and what is reserved for its own `role`.")
    return {"prefer": "reserved-only" if role not in ("", "*") and accepted == {role} else ""}


def _update(app: Fields, count: int) -> Table:
    """Marathon stops as many instances at once as it may spare, or else starts as many as it may add."""
    if "upgradeStrategy" not in app:
        return {}
    strategy = app.part("upgradeStrategy")
    least, extra = strategy.get("minimumHealthCapacity", 1.0), strategy.get("maximumOverCapacity", 1.0)
    if not (0 <= least <= 1 and 0 <= extra <= 1):
        raise app.mistake("upgradeStrategy", "Each capacity is a fraction from 0 to 1.")
    spare = count - ceil(least * count)
    return {"stop_first": spare > 0, "update_batch": max(1, spare or floor(extra * count))}


def _network(app: Fields, container: Fields, docker: Fields, table: Table) -> list[_Port]:
    address, network = app.part("ipAddress"), ""
    modes = [
        (it.choice("mode", "container", "container/bridge", "host"), it.get("name", "")) for it in app.parts("networks")
    ]
    if len(modes) > 1:
        app.note("networks", "An instance joins only the first network.")
    older = docker.choice("network", "host", "bridge", "user", "none") if "network" in docker else ""
    mode, name = (
        modes[0] if modes else (older or ("user" if "ipAddress" in app else "host"), address.get("networkName", ""))
    )
    if mode != "host":
        network = NO_NETWORK if mode == "none" else name or BRIDGE_NETWORK
    mappings = container.parts("portMappings") or docker.parts("portMappings")
    docker.skip("portMappings")  # Marathon's API gives them in both places.
    if not network:
        for mapping in mappings:
            mapping.give_up("An instance on the host's network listens on its $PORT0 and so on.")
        return _host_ports(app, table)
    app.skip("ports", "portDefinitions", "requirePorts")  # Marathon works these out from the mappings.
    if mappings and not any(it.get("containerPort", 0) or it.get("hostPort", 0) for it in mappings):
        container.note("portMappings", "A containerPort of 0 needs the host's network, so the instances are on that.")
        table["ports"] = len(mappings)
        for it in mappings:
            it.skip("protocol", "labels", "servicePort")
        return [_Port(it.get("name", ""), 0, 0, 0) for it in mappings]
    table["network"] = network
    return _mapped_ports(mappings, network == BRIDGE_NETWORK, table)


def _host_ports(app: Fields, table: Table) -> list[_Port]:
    declared = [("", it) for it in app.get("ports", [0], list[int])]
    if (field := "portDefinitions" if "portDefinitions" in app else "ports") != "ports":
        declared = [(it.get("name", ""), it.get("port", 0)) for it in map(_described, app.parts(field))]
    numbers, is_required = [number for _, number in declared], app.get("requirePorts", False)
    is_fixed = is_required and all(numbers)
    if any(numbers) and not is_fixed:
        mixed = "An instance has either fixed ports or any, so it gets any."
        app.note(field, mixed if is_required else _NO_SERVICE_PORTS)
    table["ports"] = numbers if is_fixed else len(numbers)
    return [_Port(name, number, number * is_fixed, number * is_fixed) for name, number in declared]


def _described(port: Fields) -> Fields:
    port.skip("protocol")
    port.ignore("labels", "A port has no labels, and so no virtual address.")
    port.ignore("servicePort", _NO_SERVICE_PORTS)
    return port


def _mapped_ports(mappings: Sequence[Fields], is_bridge: bool, table: Table) -> list[_Port]:
    """On a network other than the bridge, only a mapping that has a hostPort is published."""
    ports, table["publish"] = [], []
    is_fixed = all(it.get("hostPort", 0) for it in mappings if is_bridge or "hostPort" in it)
    for mapping in map(_described, mappings):
        on_host = mapping.get("hostPort", 0)
        if not (inside := mapping.get("containerPort", 0) or on_host):
            raise mapping.mistake("containerPort", "0 cannot be mixed with other ports. Give this one a number.")
        protocol, *others = sorted(mapping.choice("protocol", "tcp", "udp", "tcp,udp", "udp,tcp").split(","))
        if others:
            mapping.note("protocol", f"A port is published for one protocol, which is {protocol}.")
        if on_host and not is_fixed:
            mapping.note("hostPort", "An instance has either fixed ports of the agent or any, so it gets any.")
        if is_published := is_bridge or "hostPort" in mapping:
            text = f"{on_host}:" * is_fixed + str(inside) + "/udp" * (protocol == "udp")
            table["publish"].append(int(text) if text.isdigit() else text)
        ports.append(_Port(mapping.get("name", ""), inside, on_host * is_fixed if is_published else inside, inside))
    return ports


def _volumes(container: Fields, secrets: dict[str, str], table: Table) -> None:
    table["volumes"], table["secret_files"] = [], {}
    for volume in container.parts("volumes"):
        if "secret" in volume:
            table["secret_files"][volume.get("containerPath", "")] = _secret(
                volume, "secret", volume.get("secret", ""), secrets
            )
        elif "persistent" not in volume:
            table["volumes"] += translation.volume(volume)
        elif "persistent_volume" in table:
            volume.give_up("An instance has one persistent volume. Keep these files in a folder of the first.")
        else:
            disk, table["role"] = volume.part("persistent"), table["role"] or VOLUME_ROLE
            table |= {"persistent_volume": volume.get("containerPath", ""), "persistent_size": disk.get("size", 0)}
            disk.ignore("type", "The volume is made on the agent's root disk.", "root")
            volume.ignore("mode", "A persistent volume can be written to.", "RW")


def _secret(owner: Fields, field: str, name: str, secrets: dict[str, str]) -> str:
    if name not in secrets:
        raise owner.mistake(field, f"The app's 'secrets' do not define {name!r}.")
    return secrets[name]


def _environment(app: Fields, whole_id: str, ports: Sequence[_Port], secrets: dict[str, str], table: Table) -> None:
    """The app's own variables, and those that Marathon sets."""
    env = {"MARATHON_APP_ID": whole_id}
    env |= {f"MARATHON_APP_RESOURCE_{name.upper()}": str(table[name]) for name in ("cpus", "mem", "disk", "gpus")}
    env |= {"MARATHON_APP_DOCKER_IMAGE": table["image"]} if table["image"] else {}
    env_from, chosen = {"HOST": "host", "MESOS_TASK_ID": "task_id"}, 0
    for at, port in enumerate(ports):
        names = [*["PORT"] * (not at), f"PORT{at}", *(f"PORT_{_variable(str(it))}" for it in port[:2] if it)]
        (env if port.fixed else env_from).update(dict.fromkeys(names, str(port.fixed or f"port{chosen}")))
        chosen += not port.fixed
    if chosen:
        env_from["PORTS"] = "ports"
    elif ports:
        env["PORTS"] = ",".join(str(it.fixed) for it in ports)
    own: dict[str, Any] = app.get("env", {}, dict[str, str | int | float | dict[str, str]])
    table["secrets"] = {
        name: _secret(app, "env", it.get("secret", ""), secrets) for name, it in own.items() if isinstance(it, dict)
    }
    table["env"] = env | {name: str(it) for name, it in own.items() if not isinstance(it, dict)}
    table["env_from"] = {name: it for name, it in env_from.items() if name not in own}


def _labels(app: Fields, table: Table) -> None:
    table["labels"] = labels = app.get("labels", {}, dict[str, str])
    short = {_variable(name): value for name, value in labels.items() if len(value) < MAX_LABEL_VARIABLE}
    table["env"] |= {f"MARATHON_APP_LABEL_{name}": value for name, value in short.items()}
    table["hosts"] = re.findall(r"[^,\s]+", labels.get("HAPROXY_0_VHOST", "").lower())


def _variable(name: str) -> str:
    return re.sub(r"[^A-Z0-9_]+", "_", name.upper())


def _health(app: Fields, ports: Sequence[_Port]) -> Table | None:
    if not (checks := app.parts("healthChecks")):
        return None
    for other in checks[1:]:
        other.give_up("An instance has one health check, which is the first.")
    check = checks[0]
    protocol, path, index = check.choice("protocol", *_PROTOCOLS), check.get("path", "/"), check.get("portIndex", 0)
    number, kind = check.get("port", 0), protocol.removeprefix("MESOS_")
    health: Table = {"http": "/" + path.removeprefix("/")} if kind == "HTTP" else {"tcp": True}
    if kind == "COMMAND":
        health = {"command": ["/bin/sh", "-c", check.part("command").get("value", "")]}
    elif not (number or 0 <= index < len(ports)):
        raise check.mistake("portIndex", f"The app has no port of index {index} to check.")
    elif number := number or ports[index].checked:
        health["port"] = number
    elif index:
        health["port_index"] = index
    if kind == "HTTPS":
        check.note("protocol", "There are no checks by HTTPS, so this one only connects to the port.")
    check.skip("ipProtocol")
    delay = check.get("delaySeconds", 0)
    return health | {
        **({"delay": delay} if delay else {}),
        "interval": check.get("intervalSeconds", 60),
        "timeout": check.get("timeoutSeconds", 20),
        "start_period": check.get("gracePeriodSeconds", 300),
        "failures": check.get("maxConsecutiveFailures", 3) or NEVER,
    }
