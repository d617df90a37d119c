"""The framework of a user who has been revoked."""

from offerd.master import users
from offerd.model.access.users import User


def test_a_refused_framework_without_work_stops_subscribing(sim):
    users.add_user(sim.master.core, User("ann", roles=("*",), run_as=("nobody",)), "secret")
    ann = sim.user("ann")
    users.revoke_user(sim.master.core, "ann")
    job = sim.submit(ann)
    sim.until(lambda: "refuses the framework" in sim.job(job).wait.reason)
    sim.core.cancel(sim.caller, job)
    sim.advance(60)
    assert [it.info.id.value for it in sim.core.state.frameworks.values()] == [""]
