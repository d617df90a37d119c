import contextlib
import uuid

import pytest

from .zookeeper import ElectedCluster, Relay, running


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    with running(tmp_path_factory.mktemp("zookeeper")) as client:
        yield client


@pytest.fixture
def path():
    return f"/{uuid.uuid4().hex}/mesos"


@pytest.fixture
def relay(zookeeper):
    with contextlib.closing(Relay(zookeeper.port)) as relay:
        yield relay


@pytest.fixture
def elected(tmp_path, zookeeper, path):
    with contextlib.closing(ElectedCluster(tmp_path, zookeeper, path)) as cluster:
        yield cluster
