import pytest

from allocator.rig import Rig


@pytest.fixture
def new_rig():
    """Makes rigs, and recounts the totals of each when the test ends."""
    rigs = []

    def make(**settings):
        rigs.append(Rig(**settings))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.allocator.check_invariants()


@pytest.fixture
def rig(new_rig):
    return new_rig()
