"""What the dashboard says of dropped history, and of a drain that waits."""

from playwright.sync_api import expect

from harness.messages import ident
from harness.scheduler import FOREVER


def test_pages_count_dropped_tasks_and_name_what_a_drain_waits_for(cluster, visit):
    master = cluster.start_master(max_completed_tasks_per_framework=1)
    agent, framework = cluster.add_agent(), cluster.subscribe(name="etl", failover_timeout=FOREVER)
    for name, state in (("bad", "TASK_FAILED"), ("good", "TASK_FINISHED")):
        framework.run(agent, name, states=["TASK_RUNNING", state])
        framework.update(name, state=state)
    framework.run(agent, "live")
    framework.close()
    assert master.post("DRAIN_AGENT", agent_id=ident(agent.id)) == 200

    page = visit(f"http://{master.address}/#/agent?id={agent.id}", ("", ""))
    expect(page.get_by_text("The master has dropped 1 ended task, of which none had failed.")).to_be_visible()
    expect(page.get_by_role("link", name="bad")).to_be_visible()
    expect(page.locator("dl.facts div", has_text="Drain waits for")).to_contain_text("etl")
