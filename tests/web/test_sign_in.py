"""The dashboard's one sign-in."""

from playwright.sync_api import expect

from access.people import ALICE
from harness import wire
from harness.waiting import eventually

from .browsing import check, sign_in
from .teams import script


def session_of(page):
    """The headers with which the page proves its session."""
    cookies = "; ".join(f"{it['name']}={it['value']}" for it in page.context.cookies(page.url))
    return {"Cookie": cookies, "Offerd_Page_Key": page.evaluate("localStorage['page-key']")}


def test_one_sign_in_over_tls_lasts_through_a_reload_covers_logs_and_ends_at_sign_out(teams, visit):
    def status(path="/offerd/tasks", **headers):
        return teams.master.fetch(path, teams.tls, **headers)[0]

    teams.work("submit", name="hello", settings=script("echo over TLS"))
    (task,) = eventually(lambda: teams.ask("/offerd/tasks", search="hello", state="finished")["tasks"])
    page = visit(teams.url("task", id=task["id"]))
    with page.expect_response("**/session/begin") as refusal:
        sign_in(page, "ann", "wrong")
    assert not refusal.value.headers["www-authenticate"].startswith("Basic")  # That would open the browser's own box.
    expect(page.get_by_role("alert")).to_contain_text("wrong")
    check(page)
    sign_in(page, *teams.ann)
    expect(page.get_by_role("banner")).to_contain_text("ann")
    page.reload()
    expect(page.get_by_role("main")).to_contain_text("over TLS")
    with page.expect_download() as saving:
        page.get_by_label("Download stdout").click()
    assert saving.value.path().read_text() == "over TLS\n"

    (cookie,), session = page.context.cookies(page.url), session_of(page)
    assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Strict")
    readable = page.evaluate("JSON.stringify([document.cookie, localStorage, sessionStorage, location.href])")
    stored = b"".join(it.read_bytes() for it in teams.master.work_dir.rglob("*") if it.is_file())
    assert not [it for it in (cookie["value"], teams.ann[1]) if it in readable or it.encode() in stored]
    assert status(**session) == 200
    # Another port of the host is sent the cookie, and a script can read the key. Neither is enough.
    assert [status(**{name: value}) for name, value in session.items()] == [401, 401]
    assert status(**session, Origin="https://127.0.0.2:1") == 403

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert status(**session) == 401
    mine = [(it["event"], it["action"]) for it in teams.audited() if "ann" in (it.get("principal"), it.get("claimed"))]
    begin, end = "POST /offerd/session/begin", "POST /offerd/session/end"
    assert mine[-3:] == [("refused", begin), ("changed", begin), ("changed", end)]


def test_a_session_ends_with_its_users_secret(teams, visit):
    page = visit(teams.url("roles"))
    sign_in(page, *teams.new_user("dora"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Roles")
    secret = teams.ask("/offerd/users/change", {"name": "dora", "new_secret": True})["secret"]
    expect(page.get_by_role("main")).to_contain_text("Your session has ended")
    sign_in(page, "dora", secret)
    expect(page.get_by_role("heading", level=1)).to_have_text("Roles")

    session = session_of(page)
    teams.ask("/offerd/users/revoke", {"name": "dora"})
    expect(page.get_by_role("main")).to_contain_text("Your session has ended")
    teams.new_user("dora")
    assert teams.master.fetch("/offerd/roles", teams.tls, **session)[0] == 401


def test_a_restricted_principal_of_a_credentials_file_reads_logs_if_the_agent_knows_her_secret(cluster):
    acls = {"run_tasks": [{"principals": {"type": "NONE"}, "users": {"values": ["forbidden"]}}]}
    master = cluster.start_secure_master(ALICE, bob := ("bob", "at the master"), acls=acls)
    logins = [{"principal": name, "secret": secret} for name, secret in (ALICE, ("bob", "at the agent"))]
    agent = cluster.add_agent(http_credentials=cluster.file("logins", {"credentials": logins}))
    cluster.subscribe(auth=ALICE).run(agent, "t")
    target = "/offerd/sandbox/read?id=t&path=stdout"
    assert [wire.request(master.port, "GET", target, auth=it).status for it in (ALICE, bob)] == [200, 403]
    assert master.get("/offerd/token", agent=agent.address)["token"] is None
