import contextlib
import tempfile
from pathlib import Path

import pytest

from harness.cluster import Cluster
from offerd.cli import main


@contextlib.contextmanager
def public_cluster(**master_flags):
    """A master with the jobs framework, and an agent that any user's task can reach its sandbox on."""
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Cluster(Path(name))) as cluster:
        cluster.directory.chmod(0o755)
        cluster.start_master(jobs=True, **master_flags)
        (wheels := cluster.directory / "wheels").mkdir()
        no_index = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(wheels)}
        resources = "cpus:100;mem:8192;disk:64;disk(db):64"
        cluster.agent = cluster.add_agent(resources, executor_environment_variables=no_index)
        yield cluster


@pytest.fixture(scope="package")
def shared():
    with public_cluster() as cluster:
        yield cluster


@pytest.fixture
def offerd(shared, monkeypatch, capfd, tmp_path):
    """Runs a command in this process and in `tmp_path`. Returns its stdout, or its stderr if it is to fail."""
    monkeypatch.setenv("OFFERD_MASTER", shared.master.address)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        found, (shown, errors) = main([*map(str, arguments)]), capfd.readouterr()
        assert (found or 0) == status, errors
        return errors if status else shown

    return run
