"""Offer constraints mean what they mean in Mesos, and are refused for the same reasons."""

import pytest

from allocator.rig import constraint, offer_constraints
from offerd.allocator.state.subscription import read_agent_filters
from offerd.model.constraints import Facts, RegexLimits, read_constraint
from offerd.model.errors import InvalidError
from offerd.model.resources.text_forms import parse_attributes
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint
from offerd.wire.steps import finish

FACTS = Facts.of(pb.AgentInfo(hostname="node1", attributes=parse_attributes("rack:r1;rack:r2;level:3;hostname:x")))


@pytest.mark.parametrize(
    ("wish", "in_offer_constraints", "in_requests"),
    [
        (constraint("rack", value="r1"), True, True),
        (constraint("rack", value="r2"), False, False),
        (constraint("rack", "text_matches", regex="r"), False, False),
        (constraint("rack", "text_not_matches", regex=r"r\d"), False, False),
        (constraint("hostname", "text_matches", regex="node.*"), True, True),
        (constraint("region", "exists"), False, False),
        (constraint("absent", "text_not_equals", value="x"), True, True),
        (constraint("absent", "text_matches", regex=".*"), False, False),
        (constraint("level", "not_exists"), False, False),
        (constraint("level", value="3"), True, True),
        (constraint("level", value="4"), True, False),
        (constraint("level", "text_not_equals", value="3"), True, False),
    ],
)
def test_predicates(wish, in_offer_constraints, in_requests):
    read = read_constraint(wish, RegexLimits())
    assert (read.may_hold(FACTS), read.holds(FACTS)) == (in_offer_constraints, in_requests)


def test_all_of_one_group_must_hold():
    yes, no = constraint("rack", "exists"), constraint("rack", "not_exists")
    for groups, admitted in [([[yes, no]], False), ([[no], [yes, yes]], True)]:
        assert finish(read_agent_filters(offer_constraints("a", *groups), RegexLimits()))["a"].admits(FACTS) == admitted


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([], "empty 'RoleConstraints::groups' for role a"),
        ([[]], "empty RoleConstraints::Group"),
        ([[AttributeConstraint(selector={}, predicate={"exists": {}})]], "Exactly one"),
        ([[AttributeConstraint(selector={"pseudoattribute_type": 0}, predicate={"exists": {}})]], "pseudoattribute"),
        ([[AttributeConstraint(selector={"attribute_name": "a"}, predicate={})]], "Unknown predicate"),
        ([[constraint("a", "text_matches", regex="(")]], "Failed to construct regex"),
        ([[constraint("a", "text_matches", regex="a{120}")]], "too complex"),
        ([[constraint("a", "exists")] * 10_001], "the most is 10000"),
    ],
)
def test_malformed_constraints_are_refused(groups, message):
    with pytest.raises(InvalidError, match=message):
        finish(read_agent_filters(offer_constraints("a", *groups), RegexLimits()))


def test_constraints_for_a_role_that_the_framework_lacks_are_accepted_as_in_mesos(rig):
    assert rig.subscribe("a", constraints=offer_constraints("b", [constraint("rack", "exists")])).framework.active
