"""The client and the master agree on which agents a constraint admits."""

import itertools

import pytest

from offerd import Agent, Command, Constraint, Request, Scheduler
from offerd.model.constraints import Facts, RegexLimits, read_constraint
from offerd.model.resources.text_forms import parse_attributes, text_of
from offerd.wire.proto import mesos_pb2 as pb

from .support import in_loop

# As given to an agent, and as Mesos prints it.
SPELLINGS = {
    "[1-2,5-6]": "[1-2, 5-6]",
    "[6-6, 1-2,5-5]": "[1-2, 5-6]",
    "1.10": "1.1",
    "007": "7",
    "2.00049": "2",
    "1e3": "1000",
    "1e20": "1e+20",
    "us east": "useast",
    "r1": "r1",
}


@pytest.mark.parametrize(("given", "printed"), SPELLINGS.items())
def test_an_attribute_is_spelled_as_mesos_does(given, printed):
    assert text_of(*parse_attributes(f"a:{given}")) == printed


def test_both_sides_judge_alike():
    names = ["a", "hostname", "domain.region", "domain.zone", "zone"]
    domain = pb.DomainInfo(fault_domain={"region": {"name": "007"}, "zone": {"name": "r1"}})
    for given, place in itertools.product(SPELLINGS, [None, pb.DomainInfo(), domain]):
        attributes = parse_attributes(";".join(f"{name}:{value}" for value in (given, "second") for name in names))
        info = pb.AgentInfo(hostname="7", attributes=attributes, domain=place)
        agent, facts = Agent.of("id", info, pb.URL()), Facts.of(info)
        assert all(Constraint("a", it).holds(agent.attributes) for it in (given, SPELLINGS[given]))
        for name, value, equal in itertools.product(names, [*SPELLINGS, "7", "second", "[x", ""], [True, False]):
            constraint = Constraint(name, value, equal)
            by_master = read_constraint(constraint.message(), RegexLimits()).holds(facts)
            assert constraint.holds(agent.attributes) == by_master, (given, constraint)


@in_loop
async def test_a_job_runs_where_a_range_or_a_number_matches(cluster):
    cluster.add_agent(attributes="vlans:[1-2,5-6];release:1.10")
    async with Scheduler(cluster.master.address) as scheduler:
        for vlans, prefer in itertools.product(["[1-2,5-6]", "[1-2, 5-6]"], ["reserved", "unreserved"]):
            request = Request(constraints=[Constraint("vlans", vlans), Constraint("release", "1.10")], prefer=prefer)
            assert (await scheduler.submit(request, Command(["true"])).wait())[0].succeeded
