"""The finer rules for tasks, executors, groups and operations."""

from harness import messages as m
from harness.messages import cpus, disk, ident, launch, mem, operation, outcome, ports
from harness.waiting import becomes

BELOW_ZERO = {"nanoseconds": -1}
OWN_CGROUP = {"type": "MESOS", "linux_info": {"share_cgroups": False}}
DB = m.dynamic("db")


def environment(**variable):
    return {"value": "true", "environment": {"variables": [{"name": "A", **variable}]}}


def test_invalid_tasks_and_executors(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe("web")
    executor = framework.executor
    changes = {
        "other-agent": {"agent_id": ident("elsewhere")},
        "neither-command-nor-executor": {"executor": None},
        "negative-grace": {"kill_policy": {"grace_period": BELOW_ZERO}},
        "negative-deadline": {"max_completion_time": BELOW_ZERO},
        "check-without-details": {"check": {"type": "TCP"}},
        "relative-health-path": {"health_check": {"type": "HTTP", "http": {"port": 31000, "path": "health"}}},
        "variable-without-value": {"executor": None, "command": environment()},
        "secret-with-value": {"executor": None, "command": environment(type="SECRET", value="b")},
        "docker-without-details": {"container": {"type": "DOCKER"}},
        "volume-without-source": {"container": {"type": "MESOS", "volumes": [{"container_path": "a", "mode": "RW"}]}},
        "own-cgroup-outside-a-group": {"container": OWN_CGROUP},
        "limit-below-request": {"limits": m.quantities({"cpus": 0.5})},
        "limit-on-disk": {"limits": m.quantities({"disk": 1})},
        "other-role": {"resources": [cpus(1) | {"allocation_info": {"role": "db"}}]},
        "no-role": {"resources": [cpus(1) | {"allocation_info": {}}]},
        "revocable-and-not": {"resources": [cpus(1), cpus(1) | {"revocable": {}}]},
        "executor-of-another": {"executor": executor(framework_id=ident("another"))},
        "default-executor": {"executor": {"executor_id": ident("e"), "type": "DEFAULT"}},
        "executor-id": {"executor": executor("..")},
        "executor-grace": {"executor": executor(shutdown_grace_period=BELOW_ZERO)},
        "shared-port": {"resources": [ports((31000, 31001))], "executor": executor(resources=[ports((31001, 31002))])},
    }
    for name, change in changes.items():
        framework.accept(framework.offers(cpus=4), launch(framework.task(agent, name) | change))
        assert outcome(framework.update(name)) == ("TASK_ERROR", "SOURCE_MASTER", "REASON_TASK_INVALID"), name

    framework.accept(framework.offers(cpus=4), launch(framework.task(agent, "feedback")) | {"id": ident("op")})
    assert framework.update("feedback")["state"] == "TASK_ERROR"
    offers = framework.offers(cpus=4)
    framework.accept(offers * 2, launch(framework.task(agent, "twice")))
    assert outcome(framework.update("twice")) == ("TASK_LOST", "SOURCE_MASTER", "REASON_INVALID_OFFERS")
    framework.expect_offered(cpus=4, mem=4096)
    assert cluster.master.metrics("master/tasks_error", "master/tasks_lost") == {
        "master/tasks_error": len(changes) + 1,
        "master/tasks_lost": 1,
    }


def test_task_groups(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe()
    resources = [cpus(0.1), mem(32), disk(8)]
    executor = framework.executor(type="CUSTOM", framework_id=ident(framework.id), resources=resources)

    def launch_group(name, executor_change, task_change):
        first, second = (framework.task(agent, f"{name}-{it}") | {"executor": None} for it in (1, 2))
        group = {"executor": executor | executor_change, "task_group": {"tasks": [first, second | task_change]}}
        framework.accept(framework.offers(cpus=4), operation("LAUNCH_GROUP", **group))
        return [outcome(framework.update(f"{name}-{it}")) for it in (1, 2)]

    changes = {
        "no-framework": ({"framework_id": None}, {}),
        "no-type": ({"type": None}, {}),
        "default-with-command": ({"type": "DEFAULT"}, {}),
        "no-disk": ({"resources": resources[:2]}, {}),
        "little-memory": ({"resources": [cpus(0.1), mem(31), disk(8)]}, {}),
        "other-executor": ({}, {"executor": executor | {"executor_id": ident("other")}}),
        "limit-in-a-shared-cgroup": ({}, {"limits": m.quantities({"cpus": 2})}),
        "mixed-cgroups": ({}, {"container": OWN_CGROUP}),
        "too-large-together": ({}, {"resources": [cpus(3), mem(128)]}),
    }
    for name, change in changes.items():
        assert launch_group(name, *change) == [("TASK_ERROR", "SOURCE_MASTER", "REASON_TASK_GROUP_INVALID")] * 2, name
    assert launch_group("good", {}, {}) == [("TASK_RUNNING", "SOURCE_EXECUTOR", None)] * 2
    framework.expect_offered(cpus=1.9)


def test_invalid_operations_change_nothing_and_others_can_be_reconciled(cluster):
    agent = cluster.add_agent()
    framework = cluster.subscribe("db")
    data = m.volume("data", 64, DB)
    framework.accept(framework.offers(disk=4096), m.reserve(disk(256, DB)), m.create(data, id="made"))
    made = framework.operation_update("made", state="OPERATION_FINISHED")
    read_only = m.volume("other", 64, DB)
    read_only["disk"]["volume"]["mode"] = "RO"
    operations = {
        "static": m.reserve(cpus(1, m.static("db"))),
        "too-much": m.reserve(cpus(5, DB)),
        "volume-still-there": m.unreserve(data),
        "unreserved-disk": m.create(m.volume("other", 64)),
        "same-id": m.create(data),
        "read-only": m.create(read_only),
        "shared-without-capability": m.create(m.volume("other", 64, DB) | {"shared": {}}),
        "no-such-volume": m.destroy(m.volume("other", 64, DB)),
        "grow-by-other-disk": operation("GROW_VOLUME", volume=data, addition=disk(64)),
        "shrink-to-nothing": operation("SHRINK_VOLUME", volume=data, subtract={"value": 64}),
    }
    for name, invalid in operations.items():
        framework.accept(framework.offers(disk=4096), invalid | {"id": ident(name)})
        status = framework.operation_update(name)
        assert (status["state"], "uuid" in status) == ("OPERATION_ERROR", False), name
    assert m.volumes(cluster.master.total_resources(agent)) == {"data": 64}

    def reconcile():
        asked = {"operation_id": ident("made"), "agent_id": ident(agent.id)}
        framework.call("RECONCILE_OPERATIONS", operations=[asked])
        return framework.take("UPDATE_OPERATION_STATUS", lambda it: "uuid" not in it["status"])["status"]["state"]

    assert reconcile() == "OPERATION_FINISHED"
    assert framework.acknowledge_operation(made) == 202
    becomes(reconcile, "OPERATION_UNKNOWN")
