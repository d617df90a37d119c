import contextlib
import os

import pytest

from .people import Peer, User


@pytest.fixture(scope="package", autouse=True)
def only_offerd(request):
    if request.config.getoption("mesos"):
        pytest.skip("Mesos lets everyone in")


@pytest.fixture(scope="package")
def me():
    return User()


@pytest.fixture(scope="package")
def nobody():
    if os.geteuid():
        pytest.skip("only root can start a process as another user")
    with contextlib.closing(User("nobody")) as user:
        yield user


@pytest.fixture
def new_peer():
    with contextlib.ExitStack() as peers:
        yield lambda cluster, user, **info: peers.enter_context(contextlib.closing(Peer(cluster, user, **info)))
