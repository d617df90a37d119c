"""One cluster with a little of everything, which the tests only look at."""

from types import SimpleNamespace
from urllib.parse import urlencode

from access.people import ADMIN, ALICE, ANY, MALLORY, NONE, only
from harness import messages as m
from harness.waiting import eventually

AGENT_LOGIN = {"agent_principal": "keeper", "agent_secret": "agent-secret"}
MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"
TIGHT_MARKUP = "<img,src=x>"  # For roles, which have no spaces.
SECRET = "never-to-be-shown"
BATCH = 17
SCRIPT = (
    "mkdir 'a <i>'; echo '<script>alert(1)</script>' >'a <i>/ü.html'; seq 400000 >big; ln -s /etc/passwd out; "
    f"echo 'first <b>line'; until [ -e go ]; do sleep 0.1; done; echo 'später'; sleep {10**4}"
)

# Alice sees only what runs as `alice`, and not the role `vault`. Mallory sees all, and may read no sandbox.
_OWN = [{"principals": only("alice"), "users": only("alice")}, {"principals": only("alice"), "users": NONE}]
ACLS = {
    # The master vouches for no principal whom this restricts, so the agent asks for a login of its own.
    "run_tasks": [{"principals": {"type": "NONE"}, "users": {"values": ["forbidden"]}}],
    "view_frameworks": _OWN,
    "view_tasks": _OWN,
    "view_roles": [
        {"principals": only("admin", "mallory"), "roles": ANY},
        {"principals": NONE, "roles": only("vault")},
    ],
    "get_quotas": [{"principals": only("alice"), "roles": NONE}],
    "access_sandboxes": [{"principals": only("mallory"), "users": NONE}],
}


def command(agent, task_id, name, script, **fields):
    return {
        "name": name,
        "task_id": m.ident(task_id),
        "agent_id": m.ident(agent.id),
        "resources": [m.cpus(0.1), m.mem(32)],
        "command": {"value": script, **fields},
    }


def gives_all_back(master, framework):
    if offers := framework.held():
        framework.decline(offers, refuse=0)
    return not master.get("/offerd/offers", framework=framework.id)["total"]


def populate(cluster):
    master = cluster.start_secure_master(
        ADMIN, ALICE, MALLORY, acls=ACLS, cluster=MARKUP, contested_offer_timeout="1hrs"
    )
    agent = cluster.add_agent(
        "cpus:4;mem:4096;disk:100;disk(vault):50",
        attributes=f"rack:{TIGHT_MARKUP}",
        switch_user=False,
        http_credentials=cluster.file("keepers", " ".join(AGENT_LOGIN.values())),
    )
    quota = {"role": "eng", "guarantees": m.quantities({"cpus": 1}), "limits": m.quantities({"cpus": 3})}
    assert master.post("UPDATE_QUOTA", quota_configs=[quota]) == 200
    assert master.post("UPDATE_WEIGHTS", weight_infos=[{"role": "eng-x", "weight": 2.5}]) == 200

    web = cluster.subscribe(f"eng/{TIGHT_MARKUP}", auth=ADMIN, name=f"web {MARKUP}", webui_url="javascript:alert(1)")
    variable = {
        "name": "KEY",
        "type": "SECRET",
        "secret": {"type": "VALUE", "value": {"data": m.encode(SECRET.encode())}},
    }
    server = command(agent, "server<b>", f"server {MARKUP}", SCRIPT) | {"labels": m.labels(note=MARKUP)}
    server["health_check"] = {
        "type": "COMMAND",
        "delay_seconds": 10**4,
        "command": {"value": "true", "environment": {"variables": [variable]}},
    }
    web.launch(agent, server, command(agent, "crash", "Überlauf", "echo oops >&2; exit 3"))
    web.update("server<b>", state="TASK_RUNNING")
    web.update("crash", state="TASK_FAILED")
    web.call("SUPPRESS")
    constraints = [m.constraint("rack", "text_equals", value=MARKUP)]
    web.call("REQUEST", requests=[{"name": MARKUP, "resources": [m.cpus(1)], "constraints": constraints}])

    batch = cluster.subscribe("lab", auth=ALICE, name="batch", user="alice")
    eventually(lambda: gives_all_back(master, web))
    tasks = [command(agent, f"job-{n}", f"step {n}", "true") for n in range(BATCH)]
    tasks[0]["command"]["user"] = "bob"
    batch.launch(agent, *tasks)
    eventually(lambda: len(master.task_states("completed_tasks")) == BATCH + 1)
    batch.offers(mem=1024)
    (sandbox,) = cluster.directory.glob("agent1/**/server<b>/runs/latest")
    eventually((sandbox / "out").is_symlink)

    def url(view="", **fields):
        return f"http://{master.address}/#/{view}?{urlencode(fields)}"

    return SimpleNamespace(master=master, agent=agent, web=web, batch=batch, sandbox=sandbox, url=url)
