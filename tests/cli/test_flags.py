from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

from offerd.daemons.flags.common import DaemonFlags, FlagError, flag, optional
from offerd.daemons.flags.loader import describe_flags, load_flags
from offerd.daemons.flags.unsupported import Lack, Outcome
from offerd.daemons.master.flags import MasterFlags
from offerd.model.parsers import boolean, byte_size, duration, names
from offerd.store.flag_files import path


@dataclass(frozen=True, kw_only=True)
class Flags(DaemonFlags):
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("webui_dir", "strict"), Lack(Outcome.NO_EFFECT)),
        "log_dir": Lack(Outcome.DIFFERS, "no file is written"),
        "authenticate_frameworks": Lack(Outcome.REFUSED, "frameworks are not authenticated", ("false",)),
    }

    agent_ping_timeout: float = flag(duration, "15secs", "How long a ping may take.")
    switch_user: bool = flag(boolean, "true", "Run tasks as their user.")
    roles: tuple[str, ...] | None = optional(names, "The allowed roles.")
    credentials: Path | None = optional(path, "A file of secrets.")


def load(*arguments, **environment):
    return load_flags(Flags, ["--work_dir=/w", *arguments], environment)


def test_defaults_are_parsed_and_listen_on_loopback():
    flags = load()
    assert (flags.ip, flags.agent_ping_timeout, flags.roles, flags.work_dir) == ("127.0.0.1", 15, None, Path("/w"))


def test_scheduling_defaults_are_as_documented():
    flags = load_flags(MasterFlags, ["--work_dir=/w"], {})
    assert (flags.allocation_interval, flags.contested_offer_timeout, flags.set_aside_timeout) == (1, 30, 3600)
    assert flags.fair_share_half_life is None


@pytest.mark.parametrize(
    "arguments",
    [
        ["--agent_ping_timeout=2mins"],
        ["--agent_ping_timeout", "120secs"],
        ["--agent-ping-timeout=120000ms"],
        ["--slave_ping_timeout=2mins"],
    ],
)
def test_spellings_of_a_value(arguments):
    assert load(*arguments).agent_ping_timeout == 120


@pytest.mark.parametrize("arguments", [["--no-switch_user"], ["--switch_user=false"], ["--switch_user", "FALSE"]])
def test_spellings_of_false(arguments):
    flags = load("--quiet", *arguments)
    assert (flags.quiet, flags.switch_user, flags.as_strings()["switch_user"]) == (True, False, "false")


def test_the_command_line_wins_over_the_environment():
    flags = load("--port=1", MESOS_PORT="2", MESOS_SLAVE_PING_TIMEOUT="1secs", MESOS_SANDBOX="/not/a/flag")
    assert (flags.port, flags.agent_ping_timeout) == (1, 1)


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "roles").write_bytes(b"\xef\xbb\xbf\r\nweb,\r\n\r\nbatch\r\n")
    assert load(f"--roles=file://{tmp_path}/roles").roles == ("web", "batch")


def test_a_path_flag_never_shows_what_the_file_holds(tmp_path):
    (tmp_path / "secrets").write_text("user password")
    flags = load(f"--credentials=file://{tmp_path}/secrets")
    assert flags.credentials == tmp_path / "secrets"
    assert "password" not in str(flags.as_strings())


def test_flags_without_meaning_are_accepted_and_listed():
    flags = load("--webui_dir", "/ui", "--no-strict", "--authenticate_frameworks=false", MESOS_LOG_DIR="/log")
    assert flags.ignored == ("authenticate_frameworks", "strict", "webui_dir")
    assert flags.differences() == {"log_dir": "no file is written"}


def test_strings_hold_defaults_and_given_values():
    strings = load("--port=7").as_strings()
    assert (strings["port"], strings["agent_ping_timeout"]) == ("7", "15secs")
    assert "roles" not in strings


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--agent_ping_timout=1secs", "Did you mean --agent_ping_timeout"),
        ("--agent_ping_timeout=5", "such as 100ms, 5secs"),
        ("--agent_ping_timeout=" + "9" * 400 + "secs", "under 292 years"),
        ("--port=65536", "from 0 to 65535"),
        ("--port", "needs a value"),
        ("--no-port", "write --port=VALUE"),
        ("--ip=localhost", "IPv4"),
        ("--quiet=maybe", "true or false"),
        ("--work_dir=/again", "twice"),
        ("--roles=file:///no/such/file", "No such file"),
        ("--authenticate", "frameworks are not authenticated"),
        ("port=1", "Unexpected argument"),
    ],
)
def test_a_bad_flag_is_one_line_that_names_the_cause(argument, message):
    with pytest.raises(FlagError, match=message) as raised:
        load(argument)
    assert "\n" not in str(raised.value)


def test_a_bad_variable_is_named():
    with pytest.raises(FlagError, match=r"^Bad MESOS_PORT: expected a whole number"):
        load(MESOS_PORT="x")


def test_a_required_flag_is_asked_for():
    with pytest.raises(FlagError, match="--work_dir is required"):
        load_flags(Flags, [], {})


@pytest.mark.parametrize(("text", "size"), [("2G", 2 << 30), ("512MB", 512 << 20), ("1.5 kib", 1536), ("7B", 7)])
def test_sizes(text, size):
    assert byte_size(text) == size


def test_help_shows_defaults():
    assert "--agent_ping_timeout=VALUE  (default: 15secs)" in describe_flags(Flags)
