"""The page while its master hangs, restarts or is replaced."""

import contextlib
import re

from playwright.sync_api import expect

from access.people import ADMIN
from ha.zookeeper import ElectedCluster, running
from harness import wire
from harness.messages import cpus
from harness.waiting import eventually

from .browsing import check, rows


def test_nothing_stale_or_partial_looks_live(cluster, visit):
    master = cluster.start_secure_master(ADMIN)
    agent = cluster.add_agent()
    page = visit(f"http://{master.address}/#/agents", ADMIN)
    banner = page.get_by_role("banner")
    page.clock.set_system_time(0)
    expect(rows(page, "Agents")).to_contain_text(re.compile(r"\d s ago"))  # By the master's clock.

    master.pause()
    page.get_by_role("button", name="Reconnecting").click()
    expect(banner).to_contain_text("The master does not answer. What you see is from")
    check(page)
    agent.pause()
    master.restart()
    expect(banner).to_contain_text(re.compile("Recovering.*admin.*1 agent has yet to report", re.DOTALL))
    cluster.subscribe(auth=ADMIN).call("REQUEST", requests=[{"resources": [cpus(1)]}])
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("link", name="Running tasks")).to_have_text(
        "Running tasks\u2013Some agents have yet to report"
    )
    expect(page.locator(".requests")).to_contain_text(re.compile("yet to hear from 1 of its agents.*Wait for them"))
    agent.restart()
    page.get_by_role("button", name="Live").click()
    expect(banner).to_contain_text("Updates are paused")
    page.get_by_role("link", name="Roles", exact=True).click()
    expect(page.get_by_role("button", name="Live")).to_be_visible()


def test_the_page_follows_a_failover_with_its_view_and_its_sign_in(tmp_path_factory, visit):
    with (
        running(tmp_path_factory.mktemp("zookeeper")) as zookeeper,
        contextlib.closing(ElectedCluster(tmp_path_factory.mktemp("elected"), zookeeper, "/mesos")) as cluster,
    ):
        flags = {
            "credentials": cluster.file("credentials", " ".join(ADMIN)),
            "authenticate_http_readonly": True,
            "zk_session_timeout": "4secs",
        }
        first = cluster.add_master(**flags)
        page = visit(f"http://localhost:{first.port}/#/tasks?search=x", ADMIN)
        # A browser sends no cookie of `localhost` to this name.
        second = cluster.new_master(**flags, hostname=wire.HOST)
        second.start()
        with page.expect_response(lambda it: it.url.endswith("/session") and "ticket" in it.json()) as answer:
            ticket = {"ticket": answer.value.json()["ticket"]}
        assert wire.request(first.port, "POST", "/offerd/session/move", ticket).status == 401

        first.kill()
        eventually(second.leads)
        expect(page).to_have_url(f"http://{second.address}/#/tasks?search=x")
        expect(page.get_by_role("searchbox")).to_have_value("x")
        expect(page.get_by_role("banner")).to_contain_text(re.compile("Live.*admin", re.DOTALL))
        assert wire.request(second.port, "POST", "/offerd/session/move", ticket).status == 401
