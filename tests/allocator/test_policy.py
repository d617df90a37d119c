"""`--allocator` plug-ins."""

from pathlib import Path

import pytest

from allocator.rig import launching
from offerd.allocator import load_policy
from offerd.model.errors import InvalidError

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(rig, *roles):
    schedulers = [rig.subscribe(role, then=launching("cpus:1")) for role in roles]
    rig.agent("cpus:12")
    return [len(scheduler.tasks) for scheduler in schedulers]


def test_the_example_gives_strict_priority_within_quota(new_rig, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    rig = new_rig(policy=load_policy("priority_allocator:Priority"))
    rig.allocator.set_weights({"prod": 2, "web": 2})
    rig.quota(force=True, kept=("cpus:2", ""))
    assert run(rig, "batch", "prod", "web", "kept") == [0, 5, 5, 2]


def test_a_policy_that_fails_does_not_stop_the_offers(new_rig):
    class Broken:
        def key(self, standing):
            return standing.held["absent"]

    assert run(new_rig(policy=Broken()), "a", "b") == [6, 6]


@pytest.mark.parametrize("name", ["no_such_module:Policy", "json:JSONDecoder", "json:absent", "not a name"])
def test_a_bad_name_is_refused_with_the_remedy(name):
    with pytest.raises(InvalidError, match=r"package\.module:Class|key\(standing\)"):
        load_policy(name)


def test_mesos_name_for_the_built_in_policy():
    assert load_policy("HierarchicalDRF") is None
