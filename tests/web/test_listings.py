"""Lost agents, what waits and why, holds, roles and offers: on the page and in the command line."""

import contextlib
import re
import subprocess
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from harness import messages as m
from harness.cluster import FAST_PINGS, OFFERD, USER, Cluster
from harness.waiting import TIMEOUT, becomes, eventually
from offerd import __version__

from .browsing import PHONE, check, rows
from .site import command, gives_all_back

LONG_LABEL = "x" * 300


def offerd(master, line):
    words = line.split()
    done = subprocess.run(
        [*OFFERD, words[0], f"--master={master.address}", *words[1:]], capture_output=True, text=True, timeout=TIMEOUT
    )
    return done.stdout + done.stderr


def submit(master, name, role, **settings):
    body = {"name": name, "account": USER, "settings": {"command": ["sleep", "600"], "role": role, **settings}}
    return master.request("POST", "/offerd/jobs/submit", body).json()["id"]


def running(master):
    return master.get("/offerd/tasks", state="running")["total"]


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """`api` waits on its parent's limit of memory, and `big` has a hold on node10, where `short` runs."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("busy"))) as cluster:
        master = cluster.start_master(jobs=True, contested_offer_timeout="1hrs")
        two, ten = (
            cluster.add_agent(hostname=f"node{n}.localhost", attributes=f"rack:{rack}", switch_user=False)
            for n, rack in ((2, "r1"), (10, "r10"))
        )
        guarantee = {"guarantees": m.quantities({"cpus": 0.2})}
        quotas = [{"role": "eng", "limits": m.quantities({"mem": 2048})} | guarantee, {"role": "eng/web"} | guarantee]
        assert master.post("UPDATE_QUOTA", quota_configs=quotas) == 200
        assert master.post("UPDATE_WEIGHTS", weight_infos=[{"role": f"a{n}", "weight": 2} for n in range(12)]) == 200

        db = cluster.subscribe("db", name="db", user="bob")
        kept, leaked = (m.dynamic("db", labels=m.labels(app=it)) for it in ("pg", LONG_LABEL))
        volumes = m.volume("live", 64, kept), m.volume("old", 64, leaked)
        resources = [m.cpus(0.1), m.mem(32), m.ports((31050, 31050)), volumes[0]]
        store = command(two, "store", "store", "sleep 600") | {"resources": resources}
        reserving = m.reserve(m.disk(64, kept)), m.reserve(m.disk(64, leaked))
        db.accept(db.offers(two, cpus=3), *reserving, m.create(*volumes), m.launch(store))
        db.call("SUPPRESS")
        eventually(lambda: gives_all_back(master, db))

        eventually(lambda: master.request("GET", "/offerd/jobs/requests").status == 200)
        jobs = {"api": submit(master, "api", "eng/web", count=3, cpus=0.1, mem="1G", constraints=["rack=r1"])}
        jobs["short"] = submit(master, "short", "zdata", cpus=3, time_limit="90m", constraints=["rack=r10"])
        becomes(lambda: running(master), 4)
        jobs["big"] = submit(master, "big", "research", cpus=3.5, constraints=["rack=r10"])
        becomes(lambda: master.get("/offerd/requests", role="research")["total"], 1)
        # A request gets its hold once other work is about to overtake it.
        submit(master, "small", "zdata", time_limit="20m", constraints=["rack=r10"])
        becomes(lambda: running(master), 5)
        eventually(lambda: any(ten.id in it["agents"] for it in master.get("/offerd/agent-map")["holds"]))
        yield SimpleNamespace(
            cluster=cluster, master=master, two=two, ten=ten, jobs=jobs, url=f"http://{master.address}/#/"
        )


def test_lost_and_gone_agents_keep_their_names_under_a_new_master(cluster, visit):
    master = cluster.start_master(**FAST_PINGS)
    page = visit(f"http://{master.address}/")
    expect(page.get_by_role("main")).to_contain_text(f"offerd agent --master {master.address}")
    lost, gone = (cluster.add_agent(attributes=f"rack:r{n}") for n in (1, 2))
    expect(page.get_by_role("main")).to_contain_text(f"offerd run --master {master.address}")
    framework = cluster.subscribe(name="etl")
    framework.run(lost, "extract")
    framework.run(gone, "load")
    lost.kill()
    assert master.post("MARK_AGENT_GONE", agent_id=m.ident(gone.id)) == 200
    becomes(lambda: master.get("/offerd/agents", state="unreachable")["total"], 1)
    master.restart()

    expected = [
        re.compile(it) for it in ("agent1.*rack:r1.*unreachable.*s ago.*extract", "agent2.*rack:r2.*gone.*load")
    ]
    expect(rows(page, "Lost agents")).to_have_text(expected)
    check(page)
    page = visit(f"http://{master.address}/#/agents?group=rack&search=agent1")
    expect(rows(page, "Lost agents")).to_have_text(expected[:1])
    expect(page.get_by_role("figure")).to_have_text("r11 agent, 1 not connected")
    rows(page, "Lost agents").get_by_role("link", name="agent1").click()
    expect(rows(page, "Lost tasks")).to_have_text(["extractextractetl"])
    check(page)

    listed = offerd(master, "agents")
    assert re.search(r"agent1.localhost +rack:r1 +\d{4}-.* ago\) +1 task \(extract\)\nagent2.* \(load\)", listed)
    assert re.search(r"State +gone\nLost .* marked it gone\n(.*\n)+load +load +etl", offerd(master, "agents agent2"))
    assert re.search(f"agent1.localhost .* {__version__} ", listed)
    assert "has left the cluster" in offerd(master, "drain agent2 --yes")


def test_a_job_at_a_limit_shows_the_cause_its_remedy_and_its_wait(busy, visit):
    cause = "is limited to mem:2G and has mem:2G.*Remedy: .*offerd quota eng --limit mem:3G.*It has waited for"
    for view in ("", "waiting?search=API"):
        item = visit(busy.url + view).locator(".requests > li").first
        expect(item).to_have_text(re.compile(f"^apijob {busy.jobs['api']}in eng/weblimitRole 'eng'.* {cause}"))
    expect(item.page.locator(".requests > li")).to_have_count(1)
    assert item.get_by_role("link").first.get_attribute("href") == f"#/job?id={busy.jobs['api']}"
    page = visit(busy.url + "jobs")
    expect(rows(page, "Jobs")).to_contain_text(["It is next on 1 agent", "is limited to mem:2G"])
    page.get_by_role("link", name="api", exact=True).click()
    expect(page.locator(".callout")).to_have_text(re.compile(cause))


def test_a_search_goes_back_to_the_first_page(busy, visit):
    page = visit(busy.url + "waiting?requests=2")
    expect(page.get_by_role("main")).to_contain_text("past the end")
    page.get_by_role("searchbox").fill("api")
    expect(page.locator(".requests > li")).to_have_count(1)


def test_roles_name_the_limit_that_holds_them_and_the_overview_has_the_busiest(busy, visit):
    page = visit(busy.url + "roles?role=eng")
    expect(rows(page, "Roles")).to_contain_text(["held by its limit of 2 GB mem", "held by eng's limit of 2 GB mem"])
    expect(page.get_by_role("main")).not_to_contain_text("guarantee met")
    assert re.search(r"eng/web .* eng's mem:2G\n", offerd(busy.master, "roles"))
    expect(rows(visit(busy.url), "Roles").first).to_contain_text("zdata")
    expect(page.get_by_role("link", name="Running jobs")).to_have_text("Running jobs31 waiting")
    expect(rows(visit(busy.url + "roles?search=a1"), "Roles").get_by_role("link")).to_have_text(["a1", "a10", "a11"])


def test_the_map_shows_a_hold_with_its_job_and_its_start(busy, visit):
    page = visit(busy.url + "agents")
    hold = rows(page, "Holds").filter(has_text="big")
    expect(hold).to_have_text(re.compile(f"bigjob {busy.jobs['big']}researchnode10.*starts in 1 h (29|30) min"))
    page.locator("canvas").hover(position={"x": 50, "y": 9})
    expect(page.locator(".tip")).to_have_text(re.compile("node10.*Held forbig.*starts in 1 h"))
    check(page)


def test_agents_sort_by_number_and_an_attribute_is_found_whole(busy, visit):
    for query, names in (("", ["node2", "node10"]), ("search=rack:r1", ["node2"]), ("user=bob", ["node2"])):
        table = visit(f"{busy.url}agents?{query}").get_by_role("table", name="Agents", exact=True)
        expect(table.get_by_role("link")).to_have_text([f"{name}.localhost" for name in names])


def test_reservations_and_volumes_show_their_use_and_whole_labels(busy, visit):
    page = visit(f"{busy.url}agent?id={busy.two.id}")
    expect(rows(page, "Volumes")).to_have_text(["livedb64 MBdatayesapp=pg", f"olddb64 MBdataunusedapp={LONG_LABEL}"])
    expect(rows(page, "Reservations")).to_contain_text(["64 MB disk64 MB diskapp=pg", "unused"])
    assert page.get_by_text(LONG_LABEL).first.evaluate("(it) => it.scrollWidth <= it.clientWidth")
    check(page)
    assert re.search("live .* yes +app=pg\n.* old .* no +app=x", offerd(busy.master, "volumes"))
    assert re.search("disk:64M +disk:64M +app=pg\n.* none +app=x", offerd(busy.master, "reserve"))
    assert re.search("store .* 31050 ", offerd(busy.master, "ps"))
    expect(rows(page, "Tasks").filter(has_text="store")).to_contain_text("31050")
    expect(page.locator(".facts div", has_text="Version")).to_have_text(f"Version{__version__}")


def test_the_tasks_of_a_job_differ_on_a_phone_and_lead_to_it(busy, visit):
    page = visit(busy.url + "tasks?search=api")
    expect(rows(page, "Tasks")).to_have_count(2)
    owner = rows(page, "Tasks").first.get_by_role("link", name=f"api (job {busy.jobs['api']})")
    expect(owner).to_have_attribute("href", f"#/job?id={busy.jobs['api']}")
    page.set_viewport_size(PHONE)
    for index in (0, 1):
        expect(page.get_by_text(f"api-{busy.jobs['api']}.{index}.")).to_be_in_viewport(ratio=1)


def test_every_list_has_a_search_and_keeps_the_viewers_own_once_she_asks(busy, visit):
    page = visit(busy.url + "jobs")
    page.get_by_label("Mine").check()
    counts = {"Tasks": 4, "Frameworks": 3, "Roles": 4}
    tabs = page.locator("#sections a")
    for title in tabs.all_inner_texts()[:0:-1]:
        tabs.get_by_text(title).press("Enter")
        expect(page.locator("h1")).to_have_text(title)
        expect(page.get_by_label("Mine")).to_be_checked()
        expect(page.locator("input[type=search]")).to_be_visible()
        if title in counts:
            expect(rows(page, title)).to_have_count(counts[title])
    for title in counts:
        expect(rows(visit(f"{busy.url}{title.lower()}?user=bob"), title)).to_have_count(1)


def test_a_hoarder_takes_one_row_and_waits_once_it_only_declines(busy, visit):
    framework = busy.cluster.subscribe("lab", name="picky")
    eventually(lambda: framework.held(busy.two) and framework.held(busy.ten))
    page = visit(busy.url + "offers")
    expect(rows(page, "Holders of offers")).to_have_text([re.compile("pickylab2 offers")])
    page.get_by_role("link", name="2 offers").click()
    expect(page.get_by_role("table", name="Offers", exact=True).locator("tbody tr")).to_have_count(2)

    framework.decline(framework.held(), refuse=600)
    declined = "has declined 2 offers in a row, the first .* ago"
    said = rf"{declined}.* largest offer that it could get is cpus:[\d.]+;mem:[\d.]+[GM]"
    expect(visit(busy.url + "waiting?search=picky").locator(".requests > li")).to_have_text(
        re.compile(f"declines.*{said}")
    )
    assert re.search(said, why := offerd(busy.master, "why picky"))
    assert not re.search("REVIVE|filter", why)
    framework.call("TEARDOWN")
