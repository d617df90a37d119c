from pathlib import Path

import pytest

from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.master.flags import MasterFlags

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


@pytest.mark.parametrize(("name", "kind"), [("master.env", MasterFlags), ("agent.env", AgentFlags)])
def test_every_setting_is_a_flag(name, kind):
    lines = (DEPLOY / name).read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
    assert variables.keys() <= {f"MESOS_{flag.upper()}" for flag in kind.declared()}
