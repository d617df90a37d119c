"""The framework of a user who has been revoked."""

import pytest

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


@pytest.mark.parametrize("keeps_login", [False, True])
def test_cancelling_and_removing_end_the_tasks_of_a_refused_framework(sim, keeps_login):
    users.add_user(sim.master.core, User("ann", roles=("old",), run_as=("nobody",)), "secret")
    operator, sim.caller = sim.caller, sim.user("ann")
    cancelled, other = (sim.submit(role="old", SECONDS=1000) for _ in range(2))
    sim.deploy(role="old")
    sim.settle()
    if keeps_login:
        users.change_user(sim.master.core, User("ann", roles=("new",), run_as=("nobody",)))
    else:
        users.revoke_user(sim.master.core, "ann")
    sim.advance(1)
    sim.core.cancel(operator, cancelled)
    sim.core.remove(operator, "web")
    sim.until(lambda: not (sim.running(cancelled) or sim.running("web")), 20)
    sim.advance(20)
    assert sim.running(other)
