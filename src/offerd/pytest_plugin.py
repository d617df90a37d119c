"""The fixture `offerd_cluster`. pytest loads this module in every run, so it imports the rest only when it is used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from offerd.testing import Cluster

LOG_LINES = 20


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "offerd(agents, resources, attributes, master_flags, agent_flags): describe the offerd_cluster"
    )


@pytest.fixture
def offerd_cluster(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator["Cluster"]:
    """A master and agents of the test's own, at `$OFFERD_MASTER`. `@pytest.mark.offerd` describes them."""
    from offerd.client.connection.config import from_environment
    from offerd.testing import Cluster

    marks = list(request.node.iter_markers("offerd"))  # The nearest mark comes first.
    if any(mark.args for mark in marks):
        raise TypeError("The offerd mark takes only keywords, as in @pytest.mark.offerd(agents=2).")
    with Cluster(**{name: value for mark in reversed(marks) for name, value in mark.kwargs.items()}) as cluster:
        monkeypatch.setenv("OFFERD_MASTER", cluster.address)
        for name in from_environment():  # These settings are meant for another cluster.
            monkeypatch.delenv(f"OFFERD_{name.upper()}")
        yield cluster
        for daemon in (cluster.master, *cluster.agents):  # pytest shows these under a failure.
            tail = "\n".join(daemon.log.splitlines()[-LOG_LINES:])
            request.node.add_report_section("teardown", f"log of {daemon.name}", tail)
