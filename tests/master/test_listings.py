"""An agent's cached listing is never out of date, whatever has happened to the agent."""

from offerd.master.views.snapshot import current_listing, list_agent
from offerd.simulator.faults import run
from offerd.simulator.faults.run import run_seed


def test_cached_listings_match_fresh_ones_throughout_seeded_faults(monkeypatch):
    reused = []

    def compare(master):
        assert master.agents.changed <= {agent.account for agent in master.agents.values()}
        for agent in master.agents.values():
            reused.append(agent.account not in master.agents.changed)
            assert current_listing(master, agent) == list_agent(agent)

    monkeypatch.setattr(run, "check_accounting", compare)
    for seed in range(30):
        assert not run_seed(seed).failure
    assert any(reused)
