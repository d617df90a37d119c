"""Calls at their limits, with what follows from them. Each case is given the size of its list."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import msgspec

from load.agents import ports, request, scalar
from load.limits.rig import HUGE_AGENT, LimitRig, Scheduler
from offerd.wire.proto import scheduler_pb2

STATE = ("/state", "/slaves", "/state-summary", "GET_STATE", "GET_OPERATIONS", "/offerd/agents", "/offerd/why?name=f")
ROLES = ("/metrics", "/metrics/snapshot", "GET_METRICS", "/roles", "GET_ROLES", "/offerd/roles")
MANY_AGENTS = 500
CASES = {}


def case(size: int):
    """`size` is the most that the limits allow, in JSON."""
    return lambda function: CASES.setdefault(function.__name__, (function, size))[0]


def reserved(number: int, name: str = "cpus") -> dict:
    labels = {"labels": [{"key": str(number)}]}
    return scalar(name, 1) | {"reservations": [{"type": "DYNAMIC", "role": "web", "labels": labels}]}


def volume(number: int) -> dict:
    disk = {"persistence": {"id": str(number)}, "volume": {"container_path": "data", "mode": "RW"}}
    return reserved(0, "disk") | {"disk": disk}


def operation(name: str, **details: object) -> dict:
    return {"type": name, name.lower(): details}


def task(number: int, agent_id: dict, *resources: dict, **more: object) -> dict:
    fields = {"name": "t", "task_id": {"value": f"t{number}"}, "agent_id": agent_id, "command": {"value": "true"}}
    return fields | {"resources": list(resources) or [scalar("cpus", 1)]} | more


def launch(tasks) -> list[dict]:
    return [operation("LAUNCH", task_infos=list(tasks))]


def on_an_agent(rig: LimitRig, *accepts, **agent: object) -> None:
    rig.add_agent(**agent)
    scheduler = Scheduler(rig)
    for operations in accepts:
        scheduler.accept(operations)
    rig.read(*STATE, *ROLES)
    scheduler.call("TEARDOWN")


def reserves(numbers):
    return lambda _: [operation("RESERVE", resources=[reserved(it)]) for it in numbers]


def values(size: int) -> list[dict]:
    return [{"value": str(it)} for it in range(size)]


def names(size: int) -> dict:
    return {f"n{it}": {"value": 1} for it in range(size)}


def machines(size: int) -> list[dict]:
    return [{"hostname": f"m{it}"} for it in range(size)]


def pattern(number: int) -> dict:
    return {"selector": {"attribute_name": "rack"}, "predicate": {"text_matches": {"regex": f"r{number}.*"}}}


@case(10_000)
def reservations(rig, size):
    def unreserves(_):
        return [operation("UNRESERVE", resources=[reserved(it)]) for it in range(size)]

    on_an_agent(rig, reserves(range(size)), unreserves)


@case(10_000)
def reservations_without_feedback(rig, size):
    on_an_agent(rig, reserves(range(size)), has_feedback=False)


@case(9_900)
def piled_reservations(rig, size):
    on_an_agent(rig, *(reserves(range(it * size, (it + 1) * size)) for it in range(3)))


@case(22_000)
def one_reserve(rig, size):
    held = list(map(reserved, range(size)))
    on_an_agent(
        rig,
        lambda _: [operation("RESERVE", resources=held)],
        lambda it: launch([task(0, it, *held[: size * 10 // 22])]),
    )


@case(9_000)
def volumes(rig, size):
    def create(_):
        room = operation("RESERVE", resources=[reserved(0, "disk") | scalar("disk", size)])
        return [room, *(operation("CREATE", volumes=[volume(it)]) for it in range(size))]

    def use_half(agent_id):
        destroy = [operation("DESTROY", volumes=[volume(it)]) for it in range(0, size, 2)]
        return launch(task(it, agent_id, volume(it)) for it in range(1, size, 2)) + destroy

    on_an_agent(rig, create, use_half)


@case(20_000)
def tasks(rig, size):
    on_an_agent(rig, lambda agent_id: launch(task(it, agent_id) for it in range(size)))


@case(15_000)
def tasks_with_ports(rig, size):
    on_an_agent(rig, lambda agent_id: launch(task(it, agent_id, ports(2 * it + 1, 2 * it + 1)) for it in range(size)))


@case(10_000)
def tasks_that_fail(rig, size):
    def too_large(agent_id):
        return launch(task(it, agent_id, scalar("gpus", 1)) for it in range(2 * size))

    on_an_agent(rig, reserves(range(size)), too_large)


def group(tasks: list[dict]) -> dict:
    resources = [scalar("cpus", 0.1), scalar("mem", 32), scalar("disk", 1)]
    executor = {"type": "DEFAULT", "executor_id": {"value": "e"}, "resources": resources}
    return operation("LAUNCH_GROUP", executor=executor, task_group={"tasks": tasks})


def in_groups(rig: LimitRig, members: list[range]) -> None:
    rig.add_agent()
    rig.watch()
    scheduler = Scheduler(rig)

    def operations(agent_id):
        groups = [group([task(it, agent_id) for it in numbers]) for numbers in members]
        for it in groups:
            it["launch_group"]["executor"]["framework_id"] = scheduler.info["id"]
        return groups

    scheduler.accept(operations)
    scheduler.call("TEARDOWN")


@case(10_000)
def one_group(rig, size):
    in_groups(rig, [range(size)])


@case(7_000)
def groups(rig, size):
    in_groups(rig, [range(it, it + 1) for it in range(size)])


@case(95_000)
def labels(rig, size):
    many = {"labels": [{"key": str(it), "value": "v"} for it in range(size)]}
    on_an_agent(rig, lambda agent_id: launch([task(0, agent_id, labels=many)]))


@case(95_000)
def variables(rig, size):
    command = {"value": "true", "environment": {"variables": [{"name": str(it), "value": "v"} for it in range(size)]}}
    executor = {"executor_id": {"value": "e"}, "command": command}

    def with_executor(agent_id):
        return launch([{key: it for key, it in task(1, agent_id, executor=executor).items() if key != "command"}])

    on_an_agent(rig, lambda agent_id: launch([task(0, agent_id, command=command)]), with_executor)


@case(65_536)
def ranges(rig, size):
    spans = [{"begin": 2 * it + 1, "end": 2 * it + 1} for it in range(size)]
    on_an_agent(rig, lambda agent_id: launch([task(0, agent_id, ports(0, 0) | {"ranges": {"range": spans}})]))


@case(65_536)
def set_items(rig, size):
    def slots(numbers):
        return {"name": "slots", "type": "SET", "set": {"item": list(map(str, numbers))}}

    def one_each(agent_id):
        return launch(task(it, agent_id, slots([it])) for it in range(size // 5))

    on_an_agent(rig, one_each, resources=[*HUGE_AGENT, slots(range(size))])


@case(140_000)
def unknown_ids(rig, size):
    scheduler = Scheduler(rig)
    scheduler.call("DECLINE", offer_ids=values(size))
    scheduler.call("ACCEPT", offer_ids=values(size))
    scheduler.call("ACCEPT_INVERSE_OFFERS", inverse_offer_ids=values(size))
    scheduler.call("RECONCILE", tasks=[{"task_id": it} for it in values(size * 2 // 3)])
    scheduler.call("RECONCILE_OPERATIONS", operations=[{"operation_id": it} for it in values(size * 2 // 3)])


def with_roles(rig: LimitRig, roles: list[str]) -> None:
    scheduler = Scheduler(rig, roles, {"suppressed_roles": roles[::2]})
    with rig.phase("an agent"):
        rig.add_agent()
        offer_id, _ = scheduler.next_offer()
    scheduler.call("SUPPRESS", roles=roles)
    scheduler.call("REVIVE", roles=roles)
    scheduler.call("DECLINE", offer_ids=[offer_id])
    rig.read(*STATE, *ROLES)
    scheduler.call("UPDATE_FRAMEWORK", framework_info=scheduler.info | {"roles": [f"{it}x" for it in roles]})
    scheduler.call("TEARDOWN")


@case(20_000)
def roles(rig, size):
    with_roles(rig, [f"r{it}" for it in range(size)])


@case(19_999)
def nested_roles(rig, size):
    with_roles(rig, [f"top/r{it}" for it in range(size)])


@case(10_000)
def constraints(rig, size):
    by_role = {f"r{it}": {"groups": [{"attribute_constraints": [pattern(it)]}]} for it in range(size)}
    rig.add_agent()
    Scheduler(rig, by_role, {"offer_constraints": {"role_constraints": by_role}})
    rig.read(*STATE)


@case(55_000)
def minimums(rig, size):
    listed = [{"quantities": {f"n{it}": {"value": 1}}} for it in range(size)]
    rig.add_agent()
    Scheduler(rig, offer_filters={"web": {"min_allocatable_resources": {"quantities": listed}}})
    rig.read(*STATE)


@case(1_000)
def requests(rig, size):
    rig.add_agent()
    wanted = [[pattern(10 * it + more) for more in range(10)] for it in range(size)]
    Scheduler(rig).call("REQUEST", requests=[{"resources": [scalar("cpus", 1)], "constraints": it} for it in wanted])
    rig.read(*STATE)


@case(1_000)
def requests_among_reservations(rig, size):
    rig.add_agent()
    scheduler = Scheduler(rig)
    scheduler.accept(reserves(range(10 * size)))
    scheduler.call("SUPPRESS")
    scheduler.call("DECLINE", offer_ids=[scheduler.next_offer()[0]])
    scheduler.call("REQUEST", requests=[{"resources": [scalar("mem", 1 + it)]} for it in range(size // 5)])


def add_many_agents(rig: LimitRig) -> None:
    with rig.phase("agents"):
        rig.add_agent([scalar("cpus", 4), scalar("mem", 4096)], copies=MANY_AGENTS)


def all_hold_but_the_last(size: int) -> list[dict]:
    absent = [{"selector": {"attribute_name": f"a{it}"}, "predicate": {"not_exists": {}}} for it in range(size - 1)]
    return [*absent, {"selector": {"attribute_name": "b"}, "predicate": {"exists": {}}}]


@case(10_000)
def constraints_on_many_agents(rig, size):
    add_many_agents(rig)
    wanted = all_hold_but_the_last(size)
    by_role = {"web": {"groups": [{"attribute_constraints": wanted}]}}
    scheduler = Scheduler(rig, subscribe={"offer_constraints": {"role_constraints": by_role}})
    rig.read("/offerd/why?name=f")
    scheduler.call("REQUEST", requests=[{"resources": [scalar("cpus", 1)], "constraints": wanted, "together": True}])
    rig.read("/offerd/why?name=f", "/offerd/frameworks")


@case(10_000)
def minimums_on_many_agents(rig, size):
    """Each role wants more than any agent has, while another framework holds all offers."""
    add_many_agents(rig)
    Scheduler(rig)
    minimum = {"min_allocatable_resources": {"quantities": [{"quantities": {"cpus": {"value": 5}}}]}}
    filters = {f"top/r{it}": minimum for it in range(size)}
    framework = Scheduler(rig, filters, offer_filters=filters)
    with rig.phase("contests"):
        time.sleep(2)
    framework.call("TEARDOWN")


@case(19_999)
def roles_on_many_agents(rig, size):
    scheduler = Scheduler(rig, [f"top/r{it}" for it in range(size)])
    add_many_agents(rig)
    scheduler.call("DECLINE", offer_ids=[scheduler.next_offer()[0] for _ in range(MANY_AGENTS)])
    rig.read(*STATE)
    Scheduler(rig, id=scheduler.info["id"])


@case(16_000_000)
def message(rig, size):
    data = "A" * size if "json" in rig.encoding else bytes(size)
    Scheduler(rig).call("MESSAGE", agent_id={"value": "a"}, executor_id={"value": "e"}, data=data)


@case(200)
def many_connections(rig, size):
    scheduler = Scheduler(rig)
    body = scheduler.encode(
        "ACCEPT", offer_ids=values(1), operations=launch(task(it, {"value": "a"}) for it in range(150))
    )
    with rig.phase("ACCEPT"), ThreadPoolExecutor(size) as pool:
        list(pool.map(scheduler.post, [body] * size))


def as_a_driver(rig: LimitRig, calls: int, tasks: int, **more: object) -> None:
    """Pipeline ACCEPTs over v0. They name an offer that does not exist, since this scheduler reads nothing."""
    pid, info = f"scheduler@{rig.listen()}", {"user": "nobody", "name": "f", "id": {"value": "f"}}
    peer = rig.enter_context(socket.create_connection(("127.0.0.1", rig.cluster.port)))

    def framed(name: str, **payload: object) -> bytes:
        call = scheduler_pb2.Call(type=name, framework_id=info["id"], **payload)
        return request(pid, "mesos.scheduler.Call", call.SerializeToString())

    def wait_for(metric: str, value: int) -> dict:
        while (figures := msgspec.json.decode(rig.cluster.fetch("/metrics/snapshot")))[metric] != value:
            time.sleep(0.05)
        return figures

    peer.sendall(framed("SUBSCRIBE", subscribe={"framework_info": info}))
    wait_for("master/frameworks_active", 1)
    operations = launch(task(it, {"value": "a"}, **more) for it in range(tasks))
    accept = framed("ACCEPT", accept={"offer_ids": values(1), "operations": operations})
    with rig.phase("ACCEPT"):
        peer.sendall(accept * calls + framed("TEARDOWN"))
        if (lost := wait_for("master/frameworks_active", 0)["master/tasks_lost"]) != calls * tasks:
            raise RuntimeError(f"{lost} of {calls * tasks} tasks were answered before the teardown")


@case(20_000)
def v0_tasks(rig, size):
    as_a_driver(rig, 1, size)


@case(100)
def v0_pipelining(rig, size):
    as_a_driver(rig, size, 2000, data=bytes(800))


@case(20_000)
def weights(rig, size):
    rig.operate("UPDATE_WEIGHTS", weight_infos=[{"role": f"r{it}", "weight": 2} for it in range(size)])
    rig.read(*ROLES, "/weights", "GET_WEIGHTS", "/registrar(1)/registry")


@case(20_000)
def quotas(rig, size):
    configs = [{"role": f"r{it}", "guarantees": {f"n{it}": {"value": 1}}} for it in range(size)]
    rig.operate("UPDATE_QUOTA", quota_configs=configs, force=True)
    rig.read(*ROLES, "/quota", "GET_QUOTA", "/registrar(1)/registry")


@case(70_000)
def quota_names(rig, size):
    rig.operate("UPDATE_QUOTA", quota_configs=[{"role": "web", "guarantees": names(size)}], force=True)
    rig.add_agent()
    Scheduler(rig)
    rig.read(*ROLES, "/quota", "GET_QUOTA", "/offerd/why?name=web")


@case(85_000)
def maintenance(rig, size):
    window = {"machine_ids": machines(size), "unavailability": {"start": {"nanoseconds": 0}}}
    rig.operate("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": [window]})
    rig.read("/maintenance/schedule", "/maintenance/status", "GET_MAINTENANCE_STATUS", "/registrar(1)/registry")
    rig.operate("START_MAINTENANCE", machines=machines(size))
    rig.operate("STOP_MAINTENANCE", machines=machines(size))


@case(20_000)
def windows(rig, size):
    listed = [{"machine_ids": [it], "unavailability": {"start": {"nanoseconds": 0}}} for it in machines(size)]
    for path, body in (("/maintenance/schedule", {"windows": listed}), ("/machine/down", machines(size))):
        with rig.phase(path):
            rig.open("POST", path, msgspec.json.encode(body)).read()


@case(7_000)
def operator_reserves(rig, size):
    rig.add_agent()
    _, agent_id = Scheduler(rig).next_offer()
    held = list(map(reserved, range(size)))
    rig.operate("RESERVE_RESOURCES", agent_id=agent_id, resources=held)
    form = urlencode({"slaveId": agent_id["value"], "resources": msgspec.json.encode(held)})
    with rig.phase("/unreserve"):
        rig.open("POST", "/unreserve", form.encode()).read()
