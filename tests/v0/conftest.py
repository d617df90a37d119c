import pytest

from .driver import Driver


@pytest.fixture
def new_driver(cluster):
    """Makes v0 schedulers that have not subscribed yet."""
    drivers = []

    def make(**info):
        drivers.append(Driver(cluster, **info))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.close()


@pytest.fixture
def only_offerd(request):
    if request.config.getoption("mesos"):
        pytest.skip("offerd differs from Mesos here, on purpose")
