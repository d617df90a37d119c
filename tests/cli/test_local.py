import os
import signal

import psutil
import pytest

from harness.waiting import TIMEOUT, becomes

DAEMONISE = "setsid sleep 600 >/dev/null 2>&1 & echo up; exec sleep 600"


def test_eight_tasks_on_a_local_cluster(terminal):
    result = terminal.run(
        "run", "--local", "--count", 8, "--", "sh", "-c", "echo $OFFERD_TASK_INDEX/$OFFERD_TASK_COUNT"
    )
    assert (result.returncode, sorted(result.stdout.split())) == (0, [f"{index}/8" for index in range(8)])
    assert terminal.leftovers() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_when_the_command_is_stopped(terminal, number):
    run = terminal.start("run", "--local", "--", "sh", "-c", DAEMONISE)
    assert run.stdout.readline() == b"up\n"
    os.killpg(run.pid, number)
    assert run.communicate(timeout=TIMEOUT) == (b"", b"")
    assert run.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert terminal.leftovers() == []


def test_nothing_is_left_after_an_interrupt_during_the_start(terminal):
    run = terminal.start("run", "--local", "--", "sleep", "600")
    becomes(lambda: any(terminal.scratch.iterdir()), True)
    run.send_signal(signal.SIGINT)
    assert run.communicate(timeout=TIMEOUT) == (b"", b"")
    assert terminal.leftovers() == []


def test_a_local_cluster_takes_a_directory_of_secrets(terminal, tmp_path):
    (tmp_path / "secrets/shared").mkdir(parents=True)
    (tmp_path / "secrets/shared/token").write_text("sesame\n")
    options = "--secrets-dir", tmp_path / "secrets", "--secret", "TOKEN=token", "--secret-file", "file=token"
    result = terminal.run("run", "--local", *options, "--", "sh", "-c", "echo $TOKEN; cat file")
    assert (result.returncode, result.stdout) == (0, "sesame\nsesame\n")


def test_the_death_of_a_local_daemon_ends_the_job(terminal):
    run = terminal.start("run", "--local", "--", "sh", "-c", DAEMONISE, text=True)
    run.stdout.readline()
    [launcher] = psutil.Process(run.pid).children()
    next(it for it in launcher.children() if "agent" in it.cmdline()).kill()
    _, stderr = run.communicate(timeout=TIMEOUT)
    assert run.returncode == 125
    assert "The local agent stopped" in stderr
    assert terminal.leftovers() == []


def test_a_job_too_large_for_the_local_cluster_fails_at_once(terminal):
    result = terminal.run("run", "--local", "--resources", "mem:1024", "--mem", "2G", "true")
    assert result.returncode == 125
    assert "mem:2G" in result.stderr
    assert "mem:1G" in result.stderr


def test_a_bad_flag_of_a_local_daemon_is_one_line(terminal):
    result = terminal.run("local", "--port=0", "--resources", "cpus:many")
    assert (result.returncode, result.stderr.count("\n")) == (3, 1)
    assert "many" in result.stderr
    assert terminal.leftovers() == []


def test_a_gang_learns_its_addresses_on_a_local_cluster(terminal):
    local = terminal.start_local("--agents", 3)
    script = "echo $OFFERD_TASK_INDEX $OFFERD_HOST:$OFFERD_PORTS $OFFERD_GANG_ADDRESSES $OFFERD_GANG_HOSTS"
    result = terminal.run("run", "--count=3", "--gang", "--one-per=hostname", "--ports=1", "sh", "-c", script)
    lines = sorted(line.split() for line in result.stdout.splitlines())
    hosts, ports = zip(*(line[1].split(":") for line in lines), strict=True)
    assert len(set(hosts)) == len(set(ports)) == 3
    assert [line[2:] for line in lines] == [[",".join(line[1] for line in lines), ",".join(hosts)]] * 3

    local.send_signal(signal.SIGINT)
    assert local.wait(TIMEOUT) == 0
    assert terminal.leftovers() == []
