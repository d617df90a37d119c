import sys

import cloudpickle
import pytest

from harness.cluster import MESOS, OFFERD, Cluster


@pytest.fixture(scope="package")
def shared(request, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("functions"), MESOS if request.config.getoption("mesos") else OFFERD)
    try:
        cluster.add_agent("cpus:16;mem:16384;disk:1024;ports:[31400-31499]")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def master(shared):
    return shared.master.address


@pytest.fixture(autouse=True)
def send_the_tests_whole(request):
    """Send the test's functions by value. Otherwise each worker would import pytest."""
    cloudpickle.register_pickle_by_value(module := sys.modules[request.module.__name__])
    yield
    cloudpickle.unregister_pickle_by_value(module)
