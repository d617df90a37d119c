import pytest

from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.loader import FlagError, load_flags
from offerd.daemons.master.flags import MasterFlags


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return f"--flags_dir={folder}"


def test_files_give_flags_and_the_command_line_wins(tmp_path):
    files = {"work_dir": "/var/lib/x\r\n", "cluster": "\ufeffblue\n\n", "port": "1", "?no-root_submissions": ""}
    flags = load_flags(MasterFlags, [write(tmp_path, files), "--port=2"], {})
    assert (str(flags.work_dir), flags.cluster, flags.port, flags.root_submissions) == ("/var/lib/x", "blue", 2, False)


def test_a_folder_is_one_flag_with_an_item_for_each_file(tmp_path):
    files = {"work_dir": "/x", "master": "127.0.0.1:5050", "attributes/rack": "r1\n", "attributes/level": "3"}
    assert load_flags(AgentFlags, [write(tmp_path, files)], {}).given["attributes"] == "level:3;rack:r1"


@pytest.mark.parametrize(("files", "cause"), [({"prot": "1"}, "prot.*--port"), ({"port": "x"}, "/port")])
def test_a_bad_file_is_named(tmp_path, files, cause):
    with pytest.raises(FlagError, match=cause):
        load_flags(MasterFlags, [write(tmp_path, files), "--work_dir=/x"], {})


@pytest.mark.parametrize("kind", [MasterFlags, AgentFlags])
def test_a_folder_of_modules_stops_the_start(tmp_path, kind):
    with pytest.raises(FlagError, match="modules cannot be loaded"):
        load_flags(kind, [write(tmp_path, {"work_dir": "/x", "modules_dir": "/etc/mesos-modules"})], {})
