import os

from harness.cluster import OFFERD


def closing(redirection):
    return ["sh", "-c", f'exec "$@" {redirection}', "sh", *OFFERD]


def test_a_command_that_prints_nothing_does_not_fail_once_its_terminal_has_closed(terminal, cluster):
    cluster.add_agent()
    terminal.use(cluster.master.address)
    terminal.environment["PYTHONUNBUFFERED"] = "1"  # Even an empty text is then written.
    ours, theirs = os.openpty()
    os.close(ours)
    with os.fdopen(theirs, "wb") as closed:
        ended = terminal.run("run", "--cpus=0.1", "true", stdout=closed)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_what_is_meant_for_a_closed_stream_is_dropped(terminal):
    assert terminal.run("no-such-command", program=closing("2>&-")).stdout == ""
    ended = terminal.run("--help", program=closing(">&-"))
    assert (ended.returncode, ended.stderr) == (0, "")
