"""Whatever replaces a file that a user has named leaves a special file alone. A pipe stands in for /dev/null."""

import contextlib
import os

import pytest

from offerd import archive
from offerd.client.scheduler.recovery import write_id
from offerd.model.errors import OfferdError
from offerd.simulator.whatif.report.page import write_page
from offerd.store.backup import write_backup


def unpack(path):
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        unpacker = archive.Unpacker(folder, path.name.encode(), overwrites=True)
        unpacker.feed(archive.START + archive.member(0, b"", 0o100644, b"new") + archive.END)


@pytest.mark.parametrize(
    "write",
    [unpack, lambda it: write_backup(it, {}), lambda it: write_id(it, "id"), lambda it: write_page(it, None, [])],
    ids=["cp", "backup", "framework's ID", "report"],
)
def test_a_special_file_is_not_replaced(tmp_path, write):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises((OfferdError, OSError), match="It is a device, a pipe or a socket"):
        write(pipe)
    assert pipe.is_fifo() and [*tmp_path.iterdir()] == [pipe]


def test_a_backup_does_not_replace_a_link(tmp_path):
    (link := tmp_path / "stdout").symlink_to("elsewhere")
    with pytest.raises(OfferdError, match="It is a link"):
        write_backup(link, {})
    assert link.is_symlink()
