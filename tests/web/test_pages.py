"""The dashboard in Chromium. Any error of a script, and anything that the page's policy stops, fails a test."""

import re

from playwright.sync_api import expect

from access.people import ADMIN, ALICE, MALLORY

from .browsing import check, rows
from .site import BATCH, MARKUP, TIGHT_MARKUP


def test_every_view_shows_markup_as_text_and_is_accessible(site, visit):
    views = {
        site.url(): [f"web {MARKUP}", TIGHT_MARKUP, "0.1 of 4", "None of the 1 agent has"],
        site.url("roles"): [TIGHT_MARKUP, "2.5"],
        site.url("agents", group="rack"): [f"{TIGHT_MARKUP}1 agent, 3% used", "agent1.localhost"],
        site.url("agent", id=site.agent.id): [f"rack:{TIGHT_MARKUP}", f"server {MARKUP}", "vault"],
        site.url("frameworks"): [f"web {MARKUP}", "batch"],
        site.url("framework", id=site.web.id): [f"web {MARKUP}", "javascript:alert(1)", f"server {MARKUP}"],
        site.url("tasks"): [f"server {MARKUP}", "Überlauf"],
        site.url("task", id="server<b>"): [f"note={MARKUP}", "server<b>"],
        site.url("offers"): ["batch", "agent1.localhost"],
        site.url("waiting"): [f"web {MARKUP}{MARKUP}", "no match"],
        site.url("task", id=MARKUP): ["There is no task"],
        site.url("<b>"): ["no such page"],
    }
    for url, texts in views.items():
        page = visit(url, ADMIN)
        for text in texts:
            expect(page.get_by_role("main")).to_contain_text(text)
        assert page.locator("main :is(img, b, [href^=javascript])").count() == 0
        check(page)
    expect(page.get_by_role("banner")).to_contain_text(MARKUP)


def test_tasks_are_found_by_the_keyboard_and_each_step_has_an_address(site, visit):
    page = visit(site.url("tasks"), ADMIN)
    expect(rows(page, "Tasks")).to_have_count(BATCH + 2)
    page.keyboard.press("/")
    page.keyboard.type("LAUF")
    expect(rows(page, "Tasks")).to_have_count(1)
    page.get_by_role("link", name="Überlauf").press("Enter")
    expect(page.get_by_role("listitem").last).to_contain_text(re.compile("failed.*status 3"))
    expect(page.get_by_role("navigation", name="Logs").locator("[aria-current]")).to_have_text("stderr")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("LAUF")
    page.get_by_label("State").select_option("running")
    expect(page.get_by_role("main")).to_contain_text("No task matches.")
    assert page.url.endswith("#/tasks?search=LAUF&state=running")


def test_the_server_cuts_the_pages(site, visit):
    page = visit(site.url("framework", id=site.batch.id), ADMIN)
    expect(rows(page, "Tasks")).to_have_count(15)
    with page.expect_request(re.compile("/offerd/tasks.*offset=15&limit=15")):
        page.get_by_role("link", name="Next").first.click()
    expect(rows(page, "Tasks")).to_have_count(BATCH - 15)
    page.get_by_role("button", name="Explain").click()
    expect(page.get_by_role("main")).to_contain_text("The framework has not answered")


def test_the_map_leads_to_an_agent_in_either_theme(site, visit):
    page = visit(site.url("agents"), ADMIN)
    page.get_by_role("button", name="dark theme").click()
    expect(page.locator("html")).to_have_css("background-color", "rgb(15, 18, 23)")
    page.locator("canvas").click(position={"x": 9, "y": 9})
    expect(page.get_by_role("heading", level=1)).to_have_text("agent1.localhost")
    page.get_by_role("button", name="light theme").click()
    page.evaluate("localStorage.removeItem('theme')")


def test_the_overview_counts_tasks_however_they_ended(cluster, visit):
    agent, framework = cluster.add_agent(), cluster.subscribe()
    framework.run(agent, "t")
    tile = visit(f"http://{cluster.master.address}/", ADMIN).get_by_role("link", name="Running tasks")
    expect(tile).to_have_text("Running tasks1None has ended")
    framework.kill("t")
    expect(tile).to_have_text("Running tasks01 killed")


def test_acls_hold(site, visit):
    page = visit(site.url("tasks"), ALICE)
    expect(rows(page, "Tasks")).to_have_count(BATCH - 1)
    page.get_by_role("link", name="Roles").click()
    expect(rows(page, "Roles")).to_have_count(4)
    expect(page.get_by_role("main")).not_to_contain_text("vault")
    page = visit(site.url("task", id="crash", file="stderr"), MALLORY)
    expect(page.get_by_role("alert").filter(has_text="'access_sandboxes' in --acls refuses")).to_have_count(2)
    expect(page.get_by_role("main")).not_to_contain_text("oops")
