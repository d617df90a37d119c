"""The lists and a sandbox, as a task group's agent is lost and its framework leaves."""

from harness import messages as m
from harness.cluster import FAST_PINGS
from harness.waiting import becomes

from .site import command


def test_from_a_running_group_to_a_lost_agent_and_a_completed_framework(cluster):
    master = cluster.start_master(**FAST_PINGS)
    agent, framework = cluster.add_agent(), cluster.subscribe(capabilities=["PARTITION_AWARE"], checkpoint=True)

    def states(kind):
        return [row["state"] for row in master.get(f"/offerd/{kind}")[kind]]

    def log():
        answer = master.request("GET", "/offerd/sandbox/read?id=inner&path=stdout")
        return answer.status, answer.body.decode()

    executor = {
        "type": "DEFAULT",
        "executor_id": m.ident("outer"),
        "framework_id": m.ident(framework.id),
        "resources": [m.cpus(0.1), m.mem(32), m.disk(8)],
    }
    group = {"tasks": [command(agent, "inner", "inner", "echo nested; sleep 1000")]}
    framework.accept(framework.offers(cpus=4), m.operation("LAUNCH_GROUP", executor=executor, task_group=group))
    framework.update("inner", state="TASK_RUNNING")
    becomes(log, (200, "nested\n"))

    assert master.post("DEACTIVATE_AGENT", agent_id=m.ident(agent.id)) == 200
    assert states("agents") == ["deactivated"]
    agent.kill()
    becomes(lambda: states("agents"), ["unreachable"])
    becomes(lambda: states("tasks"), ["TASK_UNREACHABLE"])
    assert log() == (404, "The task was on the agent agent1.localhost, which is not in the cluster now.")
    assert master.get("/offerd/task", id="inner")["agent_url"] is None
    assert master.get("/offerd/agent", id=agent.id)["total"] == {}
    assert master.get("/offerd/agent-map")["agents"] == [[agent.id, "agent1.localhost", "unreachable", None, 0, 0, 0]]

    framework.call("TEARDOWN")
    becomes(lambda: states("frameworks") + states("tasks"), ["completed", "TASK_KILLED"])
    overview = master.get("/offerd/overview")
    assert (overview["agents"], overview["frameworks"]) == ({"unreachable": 1}, {"completed": 1})
