import pytest

from .world import World


@pytest.fixture
def world():
    """The real core on virtual time, registered with a master that the test plays."""
    world = World()
    world.start()
    world.accept_registration()
    return world
