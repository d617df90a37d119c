"""`--flags_dir` follows the rules of the script that starts the daemons of Mesos's packages."""

import os
import subprocess

import pytest

from harness.cluster import OFFERD
from harness.waiting import TIMEOUT
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags

ZK = "zk://a:2181,b:2181/mesos"
FOLDERS = {MasterFlags: "mesos-master", AgentFlags: "mesos-slave"}


@pytest.fixture
def etc(tmp_path):
    write(
        tmp_path,
        {
            "mesos/zk": f"{ZK}\n",
            "mesos/acls": '{"permissive": false}',
            "mesos/master-credentials": "alice hunter2\n",
            "default/mesos": 'LOGS=/var/log/mesos\nULIMIT="-n 8192"\n',
            "default/mesos-master": f"PORT=5050\nZK=`cat {tmp_path}/mesos/zk`\n",
            "default/mesos-slave": f"MASTER=`cat {tmp_path}/mesos/zk`\n",
            "mesos-master/quorum": "2\n",
            "mesos-master/work_dir": "/var/lib/mesos\n",
            "mesos-slave/work_dir": "/var/lib/mesos\n",
        },
    )
    return tmp_path


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def load(kind, etc, files=None, *arguments, **variables):
    write(etc, files or {})
    return load_flags(kind, [f"--flags_dir={etc}/mesos,{etc / FOLDERS[kind]}", *arguments], variables)


def test_the_packages_own_files_start_both_daemons(etc):
    master, agent = load(MasterFlags, etc), load(AgentFlags, etc)
    assert (master.given["zk"], agent.given["master"], master.acls) == (ZK, ZK, None)
    assert master.ignored == (f"{etc}/mesos/acls", f"ULIMIT in {etc}/default/mesos", "quorum")
    assert list(agent.differences()) == ["log_dir"]


def test_the_shared_folder_gives_zookeeper_without_the_scripts(etc):
    (etc / "default" / "mesos-slave").unlink()
    assert load(AgentFlags, etc, MESOS_MASTER="elsewhere:1").given["master"] == ZK
    assert load(MasterFlags, etc, {"default/mesos-master": "ZK="}).zk is None


def test_the_scripts_set_flags_and_variables(etc):
    script = (
        "\ufeff# Ours.\r\nIP=10.0.0.$((1+1))\r\nCLUSTER='blue one'\r\nexport MESOS_QUIET=1\r\nhttp_proxy=p\r\necho hi"
    )
    flags = load(MasterFlags, etc, {"default/mesos-master": script}, MESOS_IP="10.0.0.9")
    assert (flags.ip, flags.cluster, flags.quiet, flags.exported["http_proxy"]) == ("10.0.0.2", "blue one", True, "p")
    assert load(AgentFlags, etc, ISOLATION="cgroups/cpu", PORT="1").given.keys() & {"isolation", "port"} == {
        "isolation"
    }


def test_a_script_that_fails_is_named_and_not_quoted(etc):
    with pytest.raises(FlagError, match="default/mesos failed at line 2") as refused:
        load(MasterFlags, etc, {"default/mesos": "A=1\nhunter2\n"})
    assert "hunter2" not in str(refused.value)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_strangers_script_is_not_run(etc):
    write(etc, {"default/mesos": f"touch {etc}/ran"})
    os.chown(etc / "default" / "mesos", 65534, -1)
    with pytest.raises(FlagError, match="belongs to another user"):
        load(MasterFlags, etc)
    assert not (etc / "ran").exists()


def test_a_file_wins_over_a_variable_and_the_command_line_over_both(etc):
    files = {"cluster": "\ufeffblue\r\n\n", "port": "1", "?no-root_submissions": "", "?no-logger": "", "quiet": ""}
    files = {f"mesos-master/{name}": text for name, text in files.items()}
    flags = load(MasterFlags, etc, files, "--port=2", MESOS_CLUSTER="red", MESOS_PORT="3")
    assert (flags.cluster, flags.port, flags.root_submissions, flags.quiet) == ("blue", 2, False, True)


def test_items_come_from_files_that_are_not_empty_or_left_by_an_upgrade(etc):
    files = {"attributes/rack": "r1\n", "attributes/level": "3", "attributes/old": "", "attributes/rack.rpmnew": "r2"}
    files |= {"port.dpkg-dist": "x", "resources/cpus": "", "backup/port": "x"}
    flags = load(AgentFlags, etc, {f"mesos-slave/{name}": text for name, text in files.items()})
    assert (flags.attributes, flags.resources, flags.port) == ("level:3;rack:r1", None, 5051)


def test_a_folder_of_any_other_name_is_all_flags(tmp_path):
    write(tmp_path, {"ours/zk": ZK, "ours/work_dir": "/x", "default/mesos": "exit 1"})
    assert load_flags(AgentFlags, [f"--flags_dir={tmp_path}/ours"], {"IP": "10.0.0.1"}).ip == "127.0.0.1"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("mesos-slave/prot", "1", "mesos-slave/prot. Did you mean --port"),
        ("mesos-slave/resources", "cpus:many", "mesos-slave/resources: .*cpus"),
        ("mesos-slave/attributes/keys", "{a,b}", "mesos-slave/attributes: .*keys"),
        ("mesos-slave/default_role", "a b", "mesos-slave/default_role"),
        ("mesos-slave/acls", "/etc/offerd/no-acls", "mesos-slave/acls='/etc/offerd/no-acls': No such file"),
        ("mesos-slave/modules_dir", "/etc/modules", "modules_dir is not supported: C.. modules"),
        ("default/mesos-slave", "IP=localhost", "IP in .*default/mesos-slave: expected an IPv4"),
    ],
)
def test_an_error_names_the_file(etc, name, text, cause):
    with pytest.raises(FlagError, match=cause):
        load(AgentFlags, etc, {name: text})


def test_an_error_that_comes_after_parsing_names_the_file_too(tmp_path):
    write(tmp_path, {"flags/domain": "{}"})
    command = [*OFFERD, "master", "--port=0", f"--work_dir={tmp_path}/work", f"--flags_dir={tmp_path}/flags"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (ended.returncode, f"--domain is set by {tmp_path}/flags/domain" in ended.stderr) == (1, True)
