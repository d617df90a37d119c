"""Failures that Mesos's users have met, and the policies that no other test runs with real processes."""

import signal

from harness.cluster import is_running
from harness.waiting import becomes

from .tasks import command_task, start


def test_restart_may_add_to_a_running_agent_and_not_take_away(cluster):
    agent = cluster.add_agent("cpus:2;mem:512;ports:[31000-31010]", attributes="rack:r1")
    framework = cluster.subscribe(checkpoint=True)
    pid, before = start(framework, agent, "t", "sleep 100"), agent.id
    agent.flags |= {"resources": "cpus:2;mem:512;ports:[31000-31999]", "attributes": "rack:r1;ssd:yes"}
    agent.restart()
    assert (agent.id, agent.task_states("launched_tasks")) == (before, {"t": "TASK_RUNNING"})
    assert len(cluster.master.agents()[before]["agent_info"]["attributes"]) == 2

    agent.kill()
    agent.flags["resources"] = "cpus:1;mem:512;ports:[31000-31999]"
    agent.spawn()
    assert (agent.process.wait(20), is_running(pid)) == (1, True)
    assert all(
        words in agent.log.read_text().splitlines()[-1] for words in ("--resources", "cpus", "--recover=cleanup")
    )


def test_death_amid_the_removal_of_finished_tasks_spares_the_others(cluster):
    agent, framework = cluster.add_agent(gc_delay="1ms"), cluster.subscribe(checkpoint=True)
    pid = start(framework, agent, "stays", "sleep 100")
    framework.launch(agent, *(command_task(agent, f"t{n}", "touch $(seq 200)") for n in range(20)))
    framework.update("t0", state="TASK_FINISHED")
    agent.restart()
    becomes(lambda: [it["id"] for it in agent.get("/state")["frameworks"][0]["executors"]], ["stays"])
    becomes(lambda: cluster.master.task_states(), {"stays": "TASK_RUNNING"})
    assert is_running(pid)


def test_kill_policy_and_time_limit(cluster):
    agent, framework = cluster.add_agent(), cluster.subscribe(capabilities=["TASK_KILLING_STATE"])
    health = {"type": "COMMAND", "command": {"value": "test -e deaf"}, "delay_seconds": 0, "interval_seconds": 0.05}
    stubborn = {"kill_policy": {"grace_period": {"nanoseconds": 3 * 10**8}}, "health_check": health}
    framework.launch(
        agent,
        command_task(agent, "stubborn", "trap '' TERM; touch deaf; sleep 100") | stubborn,
        command_task(agent, "late", "sleep 100") | {"max_completion_time": {"nanoseconds": 10**8}},
    )
    framework.update("late", state="TASK_FAILED", reason="REASON_MAX_COMPLETION_TIME_REACHED")
    framework.update("stubborn", healthy=True)
    framework.kill("stubborn")
    killing, killed = (framework.update("stubborn", state=f"TASK_{name}") for name in ("KILLING", "KILLED"))
    assert signal.strsignal(signal.SIGKILL) in killed["message"]
    assert killed["timestamp"] - killing["timestamp"] > 0.25
