"""The flags that time an agent's removal reach the core, which the transcripts then exercise."""

from master.core import Agent, Core
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.main import _settings
from offerd.model.access.evaluator import Evaluator


def test_flags_become_settings():
    given = [
        *("--work_dir=/x", "--agent_removal_rate_limit=2/1hrs", "--agent_reregister_timeout=3secs"),
        *("--registry_gc_interval=100ms", "--registry_max_agent_age=1secs"),
    ]
    settings = _settings(load_flags(MasterFlags, given, {}), None, Evaluator())
    assert (settings.seconds_between_removals, settings.agent_reregister_timeout) == (1800, 3)
    assert (settings.registry_gc_interval, settings.registry_max_agent_age) == (0.1, 1)


def test_removals_that_wait_for_the_rate_limit_are_counted():
    core = Core(seconds_between_removals=3600, max_agent_ping_timeouts=5)
    for name in "ab":
        Agent(core, name).returns()
    core.wait(100)
    counts = core.master.metrics.counts
    assert (counts["slave_unreachable_scheduled"], counts["slave_unreachable_completed"]) == (2, 1)
    assert len(core.master.agents) == 1
