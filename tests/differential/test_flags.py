"""Every flag of Mesos 1.11, as listed in the two files beside this one, is taken, ignored or refused by name."""

import re
from pathlib import Path

import pytest

from harness.cluster import MESOS
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags

from .deliberate import DIFFERENT_DEFAULTS

KINDS = {"master": MasterFlags, "agent": AgentFlags}
REQUIRED = {"MESOS_WORK_DIR": "/nowhere", "MESOS_MASTER": "127.0.0.1:1"}


def load(daemon, *arguments):
    try:
        return load_flags(KINDS[daemon], arguments, REQUIRED)
    except FlagError as error:
        return str(error)


@pytest.mark.parametrize("daemon", KINDS)
def test_no_flag_is_unknown(daemon):
    names = Path(__file__).with_name(f"{daemon}_flags.txt").read_text().split()
    assert [name for name in names if re.match("Unknown flag", str(load(daemon, f"--{name}=false")))] == []


@pytest.mark.interop
def test_values_that_mesos_runs_with_are_taken_and_mean_the_same(cluster):
    daemons = {"master": cluster.start_master(command=MESOS), "agent": cluster.add_agent(command=MESOS)}
    differences = {}
    for daemon, real in daemons.items():
        for name, text in real.get("/flags")["flags"].items():
            ours, default = load(daemon, f"--{name}={text}"), getattr(load(daemon), name, None)
            if isinstance(ours, str):
                differences[name] = ours
            elif name not in real.flags and getattr(ours, name, None) != default:
                differences[name] = f"{text} in Mesos, and {default} in offerd"
    allowed = {*DIFFERENT_DEFAULTS, "help", "version"}
    report = "\n".join(f"--{name}: {how}" for name, how in differences.items() if name not in allowed)
    assert not report, report
