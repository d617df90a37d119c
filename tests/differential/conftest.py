import os

import pytest

from .pair import Pair


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", os.environ.get("DIFFERENTIAL_SEEDS", "1,2,3").split(","))


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path)
    yield pair
    pair.close()
