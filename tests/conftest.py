import signal

import pytest

from harness.cluster import MESOS, OFFERD, Cluster


def pytest_addoption(parser):
    parser.addoption("--mesos", action="store_true", help="start the real Apache Mesos in place of offerd's daemons")


def pytest_configure():
    """`nohup` and a shell's `&` ignore these signals. The programs that tests send them to would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler does not outlast `exec`.


@pytest.fixture
def cluster(request, tmp_path):
    """An empty cluster of the case's own. Its master starts on first use."""
    cluster = Cluster(tmp_path, MESOS if request.config.getoption("mesos") else OFFERD)
    yield cluster
    cluster.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show the end of each daemon's log under a failure."""
    report = yield
    if report.failed and "cluster" in getattr(item, "funcargs", {}):
        for log in sorted(item.funcargs["cluster"].directory.glob("*.log")):
            lines = log.read_text(errors="replace").splitlines()[-15:]
            report.sections.append((str(log), "\n".join(line[:300] for line in lines)))
    return report
