"""Valid calls, for the tests to send as they are or changed. See `Side.names` for the words with a dollar sign."""

from harness import messages as m
from harness.messages import cpus, disk, ident, mem, operation, ports
from harness.wire import call_body

RESOURCES = "cpus:1000;mem:100000;disk:100000;ports:[31000-31999];cpus(web):100;disk(web):10000"
AGENT = {"agent_id": ident("$agent")}
WEB, STATIC = m.dynamic("web"), m.static("web")
MACHINES = [{"hostname": "one", "ip": "127.0.0.1"}, {"hostname": "Two"}, {"ip": "127.0.0.3"}]
UUID = m.encode(b"D" * 16)  # Its version bits say 4, and Mesos looks at those.


def schedule(random):
    span = {"start": {"nanoseconds": 4 * 10**18}, "duration": {"nanoseconds": m.SECOND}}
    return {"windows": [{"machine_ids": [it], "unavailability": span} for it in random.sample(MACHINES, 2)]}


def reservable(random):
    stacks = [[WEB], [WEB], [m.dynamic("web", labels=m.labels(k="v"))], [WEB, m.dynamic("web/shop")]]
    stack = random.choice([*stacks, [STATIC, m.dynamic("web/shop")]])
    flat = cpus(1) | {"role": "web", "reservation": {}}
    return random.choice([[cpus(1, *stack)], [cpus(1, *stack), disk(64, *stack)], [flat]])


def volume(random):
    shared = {"shared": {}} if random.random() < 0.2 else {}
    return m.volume(random.choice(["v1", "v2", "v3"]), random.choice([64, 64, 128]), STATIC) | shared


def resource_operation(random):
    kind, fields = random.choice(
        [
            ("RESERVE", {"resources": reservable(random)}),
            ("RESERVE", {"resources": reservable(random)}),
            ("RESERVE", {"source": [cpus(1, WEB)], "resources": [cpus(1, m.dynamic("db"))]}),
            ("UNRESERVE", {"resources": reservable(random)}),
            ("CREATE", {"volumes": [volume(random)]}),
            ("DESTROY", {"volumes": [volume(random)]}),
            ("GROW_VOLUME", {"volume": volume(random), "addition": disk(64, STATIC)}),
            ("SHRINK_VOLUME", {"volume": volume(random), "subtract": {"value": 64}}),
        ]
    )
    return kind, fields


def quota_request(random):
    return {"role": random.choice(["db", "ads"]), "guarantee": [cpus(random.choice([1, 8])), mem(64)]}


def weights(random):
    return [{"role": random.choice(["web", "db", "db/a"]), "weight": random.choice([1, 2.5])}]


def operator_call(random):
    if random.random() < 0.5:
        kind, fields = resource_operation(random)
        suffix = {"RESERVE": "_RESOURCES", "UNRESERVE": "_RESOURCES", "CREATE": "_VOLUMES", "DESTROY": "_VOLUMES"}
        return call_body(kind + suffix.get(kind, ""), AGENT | fields)
    role, stranger = random.choice(["db", "ads"]), {"agent_id": ident("stranger")}
    config = {"role": role, "guarantees": m.quantities({"cpus": 2}), "limits": m.quantities({"cpus": 4, "mem": 64})}
    calls = [
        ("UPDATE_QUOTA", {"quota_configs": [config]}),
        ("UPDATE_QUOTA", {"quota_configs": [config | {"role": "etl"}, {"role": role}], "force": True}),
        ("SET_QUOTA", {"quota_request": quota_request(random)}),
        ("REMOVE_QUOTA", {"role": role}),
        ("UPDATE_WEIGHTS", {"weight_infos": weights(random)}),
        ("UPDATE_MAINTENANCE_SCHEDULE", {"schedule": schedule(random)}),
        ("START_MAINTENANCE", {"machines": [random.choice(MACHINES)]}),
        ("STOP_MAINTENANCE", {"machines": [random.choice(MACHINES)]}),
        ("DEACTIVATE_AGENT", AGENT),
        ("REACTIVATE_AGENT", AGENT),
        random.choice([("DRAIN_AGENT", stranger), ("MARK_AGENT_GONE", stranger)]),
        ("TEARDOWN", {"framework_id": ident("stranger")}),
        random.choice([("LIST_FILES", {"path": "/none"}), ("READ_FILE", {"path": "/none", "offset": 0})]),
    ]
    return call_body(*random.choice(calls))


def scheduler_call(random):
    task, executor = {"task_id": ident("t")}, {"executor_id": ident("e")}
    calls = [
        ("ACCEPT", {"offer_ids": [ident("o")], "operations": [m.launch(lone_task(random, "t"))]}),
        ("ACCEPT", {"offer_ids": [ident("o")], "operations": [m.reserve(cpus(1, WEB), id="op")]}),
        ("DECLINE", {"offer_ids": [ident("o")], "filters": {"refuse_seconds": 1}}),
        ("ACCEPT_INVERSE_OFFERS", {"inverse_offer_ids": [ident("o")]}),
        ("DECLINE_INVERSE_OFFERS", {"inverse_offer_ids": [ident("o")]}),
        ("REVIVE", {"roles": ["web"]}),
        ("SUPPRESS", {"roles": ["web"]}),
        ("KILL", task | AGENT),
        ("SHUTDOWN", executor | AGENT),
        ("ACKNOWLEDGE", task | AGENT | {"uuid": UUID}),
        ("ACKNOWLEDGE_OPERATION_STATUS", AGENT | {"uuid": UUID, "operation_id": ident("op")}),
        ("RECONCILE", {"tasks": [task | AGENT]}),
        ("RECONCILE_OPERATIONS", {"operations": [AGENT | {"operation_id": ident("op")}]}),
        ("MESSAGE", executor | AGENT | {"data": UUID}),
        ("REQUEST", {"requests": [AGENT | {"resources": [cpus(1)]}]}),
    ]
    return call_body(*random.choice(calls)) | {"framework_id": ident("$framework")}


def subscription(random):
    multi_role = {"roles": ["web", "db"], "capabilities": [{"type": "MULTI_ROLE"}]}
    info = {"user": "nobody", "name": "n", "failover_timeout": 0} | random.choice([multi_role, {"role": "web"}])
    predicate = random.choice([("exists", {}), ("text_equals", {"value": "a"}), ("text_matches", {"regex": "a+"})])
    constraints = m.offer_constraints("web", [m.constraint("rack", predicate[0], **predicate[1])])
    least = {"web": {"min_allocatable_resources": {"quantities": [{"quantities": m.quantities({"cpus": 1})}]}}}
    return random.choice(
        [
            {"framework_info": info, "suppressed_roles": ["web"]},
            {"framework_info": info, "offer_constraints": constraints},
            {"framework_info": info | {"offer_filters": least}},
        ]
    )


def _task(random, name):
    command = {"value": "true", "environment": {"variables": [{"name": "A", "value": "b"}]}}
    sandbox_path = {"type": "SANDBOX_PATH", "sandbox_path": {"type": "SELF", "path": "a"}}
    details = [
        {},
        {"health_check": {"type": "COMMAND", "command": command}},
        {"health_check": {"type": "HTTP", "http": {"port": 31000, "path": "/"}}},
        {"check": {"type": "TCP", "tcp": {"port": 31000}}},
        {"check": {"type": "COMMAND", "command": {"command": command}}},
        {"kill_policy": {"grace_period": {"nanoseconds": 1}}, "max_completion_time": {"nanoseconds": 1}},
        {"container": {"type": "MESOS", "volumes": [{"mode": "RW", "container_path": "b", "source": sandbox_path}]}},
        {"container": {"type": "MESOS", "linux_info": {"share_cgroups": False}}},
        {"limits": m.quantities({"cpus": 2, "mem": 64})},
        {"labels": m.labels(k="v"), "discovery": {"visibility": "CLUSTER"}},
    ]
    port = random.randrange(31000, 31020)
    more = random.choice([[], [], [cpus(0.1, STATIC)], [ports((port, port))], [volume(random)]])
    task = {"name": name, "task_id": ident(name), "resources": [cpus(0.1), mem(32), *more], "command": command}
    return task | AGENT | random.choice(details)


def _executor(random):
    resources = [cpus(0.1), mem(32), disk(8)]
    return {
        "executor_id": ident(f"e{random.randrange(40)}"),
        "framework_id": ident("$framework"),
        "resources": resources,
    }


def lone_task(random, name):
    task = _task(random, name)
    if random.random() < 0.4:
        task["executor"] = _executor(random) | {"command": task.pop("command")}
    return task


def offer_operation(random, name):
    draw = random.random()
    if draw < 0.4:
        return m.launch(lone_task(random, name))
    if draw < 0.65:
        tasks = [_task(random, f"{name}.{number}") for number in range(random.choice([1, 2]))]
        return operation("LAUNCH_GROUP", executor=_executor(random) | {"type": "DEFAULT"}, task_group={"tasks": tasks})
    kind, fields = resource_operation(random)
    return operation(kind, name, **fields)
