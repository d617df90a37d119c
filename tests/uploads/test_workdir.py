"""A task that starts in another directory than its sandbox."""

from offerd import Command
from runtime.machine import needs_root

from .projects import write
from .test_tasks import run_tasks


def test_a_task_with_an_upload_starts_as_any_other(shared, tmp_path):
    folder = write(tmp_path, {"windows.sh": "#!/bin/sh\r\necho hello\r\n"})
    (folder / "windows.sh").chmod(0o755)
    [shown] = run_tasks(shared, Command(["printenv", "server.port", "PWD"], {"server.port": "80"}, upload=folder))
    assert shown.startswith("80\n/") and shown.endswith("/_upload\n")
    assert "has Windows line ends" in run_tasks(shared, Command(["./windows.sh"], upload=folder))[0]
    assert "'_upload/nowhere'" in run_tasks(shared, Command(["true"], upload=folder, workdir="nowhere"))[0]


@needs_root
def test_the_working_directory_is_entered_with_the_rights_of_the_task(shared):
    [message] = run_tasks(shared, Command(["ls"], workdir=str(shared.directory / "agent1/supervisor")))
    assert "Permission denied" in message
