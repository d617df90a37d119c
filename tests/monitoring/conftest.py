from types import SimpleNamespace

import pytest

from harness.cluster import RESOURCES, Cluster

ADMIN, GUEST = ("admin", "admin-secret"), ("guest", "guest-secret")
ODD_ROLE = 'é"\\{x=1},#/resources/cpus'
ODD_NAME = 'a "b"\\\nlevel=error \x1b[2J\r\u2028'


@pytest.fixture(scope="package")
def watched(tmp_path_factory):
    """A cluster in which something of everything has happened. The master logs JSON, and the agent pairs."""
    cluster = Cluster(tmp_path_factory.mktemp("watched"))
    guest = {"principals": {"values": [GUEST[0]]}}
    acls = {
        "view_roles": [guest | {"roles": {"type": "NONE"}}],
        "view_frameworks": [guest | {"users": {"type": "NONE"}}],
    }
    try:
        master = cluster.start_secure_master(ADMIN, GUEST, acls=acls, log_format="json", jobs=True)
        master.get("/offerd/jobs")  # The first call starts the jobs framework, which has metrics too.
        agent = cluster.add_agent(f"{RESOURCES};licences:7")
        assert master.set_quota(ODD_ROLE, limits={"cpus": 3}) == 200
        assert master.set_quota("prod", guarantees={"cpus": 1}) == 200
        framework = cluster.subscribe(ODD_ROLE, name=ODD_NAME, auth=ADMIN)
        framework.run(agent, "killed")
        framework.run(agent, "running")
        framework.kill("killed")
        framework.update("killed", state="TASK_KILLED")
        framework.call("RECONCILE", tasks=[])
        framework.launch(agent, framework.task(agent, "huge", cpus=0) | {"resources": []})
        framework.update("huge", state="TASK_ERROR")
        yield SimpleNamespace(cluster=cluster, master=master, agent=agent, framework=framework)
    finally:
        cluster.close()
