import socket
from pathlib import Path

import pytest

from offerd.cli import main
from offerd.cli.commands import COMMANDS


def exit_code(arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    assert exit_code([command, "--help"]) == 0
    assert f"usage: offerd {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("rum", "Did you mean 'run'"),
        ("run", "no command"),
        ("run echo \udcff", "not UTF-8"),
        ("run --count=0 true", "at least 1"),
        ("run --cpus=nan true", "--cpus"),
        ("run --mem=2X true", "such as 512MB"),
        ("run --role=a//b true", "slash"),
        ("run --one-per= true", "is empty"),
        ("run --cuont=2 true", "--cuont"),
        ("run --local --master=m true", "either"),
        ("run --agents=2 true", "--local"),
        ("quota --limit=cpus:1", "name the role"),
        ("quota web --limit=cpus:2,mem:1G", "';'"),
        ("weights web=0", "positive"),
        ("master --work_dir=w --prot=1", "Did you mean --port"),
        ("agent --work_dir=w", "--master is required"),
    ],
)
def test_a_mistake_is_one_line(arguments, words, capsys):
    assert exit_code(arguments.split()) in (1, 2, 125)
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_full_disk_is_one_line(terminal):
    with Path("/dev/full").open("w") as full:
        result = terminal.run("completion", "bash", stdout=full)
    assert result.stderr == "offerd completion: Cannot write the output: No space left on device.\n"


@pytest.mark.parametrize("arguments", ["run true", "why web", "roles"])
def test_a_master_that_is_not_there_is_one_line(terminal, arguments):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        terminal.use(address := f"127.0.0.1:{deaf.getsockname()[1]}")
        result = terminal.run(*arguments.split())
    [line] = result.stderr.splitlines()
    assert result.returncode == (125 if arguments.startswith("run") else 3)
    assert f"Cannot reach the master at {address}" in line
