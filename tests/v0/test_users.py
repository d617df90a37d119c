"""v0 schedulers of the registry's users."""

from harness import wire

ADMIN = ("admin", "admin-secret")


def test_a_user_needs_the_grant_and_loses_her_framework_with_her_secret(cluster, new_driver):
    master = cluster.start_master(credentials=cluster.file("all", " ".join(ADMIN)), authenticate_frameworks=True)

    def change(verb, **body):
        return wire.request(master.port, "POST", f"/offerd/users/{verb}", body, auth=ADMIN).json()["secret"]

    driver = new_driver(failover_timeout=600)
    assert not driver.authenticate("alice", change("add", name="alice", run_as=["svc"]))
    assert driver.authenticate("alice", change("change", name="alice", set={"v0": True}, new_secret=True))
    driver.subscribe()
    info = master.frameworks()[driver.id]["framework_info"]
    assert (info["principal"], info["user"]) == ("alice", "svc")
    change("change", name="alice", new_secret=True)
    assert "secret" in driver.error()
    assert not master.frameworks()[driver.id]["connected"]
