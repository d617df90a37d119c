"""The manual's commands, the example scenarios, and a live cluster."""

import asyncio
import re
import shlex
from pathlib import Path

import pytest

from cli.conftest import terminal as terminal
from cli.test_docs import blocks, check, matches
from harness.browser import CHROMIUM, chromium
from harness.waiting import eventually
from offerd import Operator
from simulator.whatif.scenarios import column, hungry, toml

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/guides/what-if.md").read_text()


@pytest.mark.parametrize("block", blocks(MANUAL, "console"), ids=["first", "live", "trace"])
def test_the_manual(simulate, terminal, block):
    def prints(arguments, expected):
        outputs.append("".join(simulate.run(None, *arguments, "--master", terminal.environment["OFFERD_MASTER"])[1:]))
        return matches(expected, outputs[-1])

    outputs = []
    Path("scenario.toml").write_text(blocks(MANUAL, "toml")[0])
    Path("jobs.csv").write_text(blocks(MANUAL, "csv")[0])
    for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        line, expected = step.split("\n", 1)
        if line.startswith("offerd simulate"):  # A job in the background takes a moment to start.
            eventually(lambda: prints(shlex.split(line)[2:], expected), explain=lambda: outputs[-1])  # noqa: B023
        else:
            check(terminal, line, expected)


@pytest.mark.parametrize("file", sorted((ROOT / "examples/scenarios").glob("*.toml")), ids=lambda file: file.stem)
def test_the_examples(simulate, file):
    baseline, changed = simulate.report(None, file, "--until", "3h")["policies"]
    assert baseline["cluster"]["tasks"] == changed["cluster"]["tasks"] > 0
    assert baseline["settings"] != changed["settings"]


def test_a_live_cluster_gives_agents_reservations_weights_quota_and_flags(simulate, cluster):
    master = cluster.start_master(weights="web=3", fair_sharing_excluded_resource_names="disk,gpus")
    cluster.add_agent("cpus:8;cpus(db):2;mem:1000;disk:100", attributes="rack:r1")
    assert master.set_quota("batch", limits={"cpus": 1}) == 200
    live = ("--from-master", master.address)

    before, after = simulate.report(None, *live, "--limit", "batch=")["policies"]
    assert (list(before["roles"]), before["capacity"]["cpus"]) == (["batch", "db", "web"], 10)
    assert before["settings"]["weight of web"] == "3"
    assert (column(before, "started")[0], column(after, "started")[0]) == (1, 2)

    loads = [hungry(role, constraints="rack=r1") for role in ("batch", "web")]
    before, after = simulate.report(toml([], *loads, until=60, roles={"batch": {"limit": ""}}), *live)["policies"]
    assert (column(before, "started"), column(after, "started")) == ([1, 7], [2, 6])

    async def limit_run_time():
        async with Operator(master.address) as operator:
            await operator.update_quota("web", max_run_time=10)

    asyncio.run(limit_run_time())
    [only] = simulate.report(toml([], hungry("web", tasks=1), until=60), *live)["policies"]
    assert only["roles"]["web"]["timed_out"] == 1


@pytest.mark.parametrize(("teams", "shown"), [(3, 3), (12, 9)])
def test_the_plots_of_many_roles_go_by_their_parents(simulate, teams, shown):
    loads = [hungry(f"team{number % teams}/role{number}", tasks=1) for number in range(24)]
    assert simulate.run(toml("cpus:24", *loads, until=60), "--html", "report.html")[0] == 0
    names = set(re.findall(r"<polygon[^>]*><title>(.*?)</title>", Path("report.html").read_text()))
    assert (len(names), "team0" in names, "(other roles)" in names) == (shown, True, teams > shown)


def test_a_resource_has_one_colour_when_added_agents_bring_another(simulate):
    scenario = toml("cpus:4;mem:4G", hungry("a"), until=60, compare={"agents": [{"resources": "cpus:4;gpus:1"}]})
    assert simulate.run(scenario, "--html", "report.html")[0] == 0
    curves = re.findall(r'stroke="([^"]*)"><title>(cpus|gpus|mem)<', Path("report.html").read_text())
    assert (len(curves), len(set(curves)), len(dict(curves))) == (5, 3, 3)


@pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")
def test_the_page_in_a_browser(simulate):
    role, name = "<img/src=x>&amp;", '"></title></svg><script>document.title = "taken"</script>'
    scenario = toml("cpus:4", hungry(role, name=name), hungry("b"), until=60, title=name, compare={"name": name})
    assert simulate.run(scenario, "--weight", "b=3", "--html", "report.html")[0] == 0
    with chromium() as browser:
        page, requests = browser.new_page(offline=True), []
        page.on("request", requests.append)
        page.goto((simulate.folder / "report.html").as_uri())
        assert (page.inner_text("h1"), page.locator("script, img").count(), len(requests)) == (name, 0, 1)
        assert page.locator(".figures tr", has_text=role).locator("td").nth(2).inner_text() == "50% \u2192 25%"
        holders = page.locator("section", has_text="Who holds the cpus").locator("polygon")
        heights = [holders.nth(index).bounding_box()["height"] for index in range(4)]
        assert [height / sum(heights[:2]) for height in heights] == pytest.approx([0.5, 0.5, 0.25, 0.75], abs=0.01)
