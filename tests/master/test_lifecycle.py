"""The lifecycle tables of agents and frameworks, and the records that follow them."""

from itertools import product

import pytest

from master.core import Agent, Core, Scheduler
from offerd.master.state.lifecycle import (
    AGENT_TRANSITIONS,
    FRAMEWORK_TRANSITIONS,
    AgentChange,
    AgentState,
    FrameworkChange,
    FrameworkState,
)
from offerd.master.views.metrics import metrics
from offerd.model.errors import InvariantError
from offerd.wire import ids


def reachable(transitions, start):
    found = [start]
    for state in found:
        found += {after for (before, _), after in transitions.items() if before is state} - set(found)
    return set(found)


def agent_in(state):
    """A master's agents, and the ID of one that has been led to this state as the handlers would lead it."""
    core, change = Core(), AgentChange
    agents, registry, key = core.master.agents, core.master.registry, ids.encode("a")
    resting = {"RECOVERED": registry.agents, "UNREACHABLE": registry.unreachable, "GONE": registry.gone}
    paths = {
        "REGISTERED": [],
        "DISCONNECTED": [change.LINK_CLOSED],
        "REREGISTERING": [change.REREGISTRATION_STORED],
        "INTERRUPTED": [change.REREGISTRATION_STORED, change.LINK_CLOSED],
        "MARKING_UNREACHABLE": [change.TIMED_OUT],
        "MARKING_GONE": [change.MARKED_GONE],
        "REMOVING": [change.REMOVED],
    }
    if state.name in resting:
        resting[state.name].put_encoded(key, b"")
    elif state is AgentState.ADMITTING:
        agents.advance(key, change.REPORT_RECEIVED)
    elif state.name in paths:
        Agent(core).returns()
        for step in paths[state.name]:
            agents.advance(key, step)
    assert agents.state_of(key) is state
    return agents, key


@pytest.mark.parametrize("state", AgentState)
def test_agent_follows_each_row_and_refuses_each_absent_one(state):
    for change in AgentChange:
        agents, key = agent_in(state)
        assert agents.allows(key, change) == ((state, change) in AGENT_TRANSITIONS)
        if (after := AGENT_TRANSITIONS.get((state, change))) is None:
            with pytest.raises(InvariantError):
                agents.advance(key, change)
            assert agents.state_of(key) is state
        else:
            assert agents.advance(key, change) is after
            assert key not in agents or agents[key].state is after


@pytest.mark.parametrize(("state", "change"), list(product(FrameworkState, FrameworkChange)))
def test_framework_follows_each_row_and_refuses_each_absent_one(state, change):
    framework = Scheduler(Core()).framework
    framework.state = state
    if (after := FRAMEWORK_TRANSITIONS.get((state, change))) is None:
        with pytest.raises(InvariantError):
            framework.advance(change)
    else:
        framework.advance(change)
    assert framework.state is (after or state)


def test_every_state_can_be_reached_and_can_end():
    assert reachable(AGENT_TRANSITIONS, AgentState.UNKNOWN) | {AgentState.RECOVERED} == set(AgentState)
    assert reachable(FRAMEWORK_TRANSITIONS, FrameworkState.RECOVERED) == set(FrameworkState)
    assert all(AgentState.UNKNOWN in reachable(AGENT_TRANSITIONS, state) for state in AgentState)
    assert all(FrameworkState.REMOVED in reachable(FRAMEWORK_TRANSITIONS, state) for state in FrameworkState)


def test_gone_agent_cannot_return_until_the_registry_forgets_it():
    unless_pruned = {row: after for row, after in AGENT_TRANSITIONS.items() if row[1] is not AgentChange.PRUNED}
    assert reachable(unless_pruned, AgentState.MARKING_GONE) == {AgentState.MARKING_GONE, AgentState.GONE}


def test_removed_framework_stays_removed():
    assert reachable(FRAMEWORK_TRANSITIONS, FrameworkState.REMOVED) == {FrameworkState.REMOVED}


def test_agent_whose_report_is_being_stored_counts_once_in_the_metrics():
    def in_transition():
        return next(it.value for it in metrics(core.master) if it and it.key == "registrar/queued_operations")

    agent = Agent(core := Core())
    agent.tell(agent.report())
    assert in_transition() == 1
    core.wait()
    assert in_transition() == 0
