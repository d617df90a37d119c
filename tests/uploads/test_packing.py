"""What goes into an archive, and what may come out of one."""

import contextlib
import os
import random
import shutil
import stat
import subprocess

import pytest

from offerd import BatchJob, Command, Upload, archive
from offerd.client.uploads import packing
from offerd.model.errors import InvalidError

from .projects import tree, wheel, write

FOLDER, FILE, LINK = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


def unpack(data, target, piece=1000, **options):
    folder = os.open(target.parent, os.O_RDONLY)
    with contextlib.closing(archive.Unpacker(folder, target.name.encode(), **options)) as unpacker:
        try:
            for start in range(0, len(data), piece):
                unpacker.feed(data[start : start + piece])
            unpacker.finish()
        finally:
            os.close(folder)
    return target


def unpacked(upload, target):
    return unpack(upload.read(0, upload.size), target, 7)


def test_modes_links_empty_folders_and_odd_names_are_kept(tmp_path):
    names = ("stdout", "a b", "-rf", "line\nbreak", "é", os.fsdecode(b"\xff"), "x" * 255, "closed/file", "run.sh")
    folder = write(tmp_path / "in", {"empty/": "", **dict.fromkeys(names, "text")})
    for name, target in {"inside": "closed/file", "outside": "/etc", "nowhere": "missing", "loop": "."}.items():
        (folder / name).symlink_to(target)
    for name, mode in {"run.sh": 0o755, "stdout": 0o400, "closed": 0o500}.items():
        (folder / name).chmod(mode)
    expected = tree(folder)
    os.mkfifo(folder / "pipe")
    (write(folder, {".git/config": ""}) / "run.sh").chmod(0o4755)
    assert tree(unpacked(Upload.of_folder(folder), tmp_path / "out")) == expected


def test_the_digest_follows_the_content_alone(tmp_path):
    first, second = (write(tmp_path / name, {"a": "1", "b/c": "2"}) for name in ("first", "second"))
    os.utime(second / "a", (0, 0))
    assert Upload.of_folder(first) == Upload.of_folder(second)
    (second / "a").chmod(0o700)
    assert Upload.of_folder(first) != Upload.of_folder(second)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_what_is_ignored_is_what_git_ignores(tmp_path):
    draw, names = random.Random(1), ("a", "b", "a.o", "c d", "#e")
    parts = (*names[:4], r"\#e", "*", "**", "*.o", "?", "[ab]", "[!a]*", "a*")
    for round_ in range(int(os.environ.get("IGNORE_ROUNDS", "40"))):
        top = write(tmp_path / str(round_), {".git/refs/": "", ".git/objects/": "", ".git/HEAD": "ref: refs/heads/x"})
        for _ in range(25):
            with contextlib.suppress(OSError):  # The name may be that of a file already.
                write(top, {"/".join(draw.choices(names, k=draw.choice((2, 3, 3, 4)))): ""})
        folders = [top, *sorted(it for it in top.rglob("*") if it.is_dir() and ".git" not in it.parts)]
        for folder in [top, *draw.sample(folders, 3)]:
            patterns = ("/".join(draw.choices(parts, k=draw.choice((1, 1, 2, 3)))) for _ in range(3))
            lines = (draw.choice(("", "", "!", "/", "!/")) + it + draw.choice(("", "", "/", " ")) for it in patterns)
            (folder / ".gitignore").write_text(draw.choice(("\n", "\r\n")).join(lines))
        git = ["git", "-c", "core.excludesFile=", "ls-files", "-z", "--others", "--exclude-standard"]
        for folder in (top, draw.choice(folders)):
            listed = set(subprocess.check_output(git, cwd=folder, text=True).split("\0")) - {""}
            ours = {str(it.source.relative_to(folder)) for it in packing.members_of(folder, 1) if it.source.is_file()}
            assert ours == listed or (not listed and folder != top), folder


def test_offerdignore_wins_and_a_folder_that_git_ignores_can_be_uploaded(tmp_path):
    rules = {".gitignore": "\ufeffbuild/\n*.bin\n", ".offerdignore": "!model.bin\n.*ignore\ndocs\n"}
    top = write(tmp_path, {".git/": "", "model.bin": "", "other.bin": "", "docs/a": "", "build/a.bin": "", **rules})
    assert [it.name for it in packing.members_of(top, 1)] == ["model.bin"]
    assert [it.name for it in packing.members_of(top / "build", 1)] == ["a.bin"]


def test_a_folder_past_the_limits_is_refused_with_its_largest_files(tmp_path, monkeypatch):
    folder = write(tmp_path, {"data/huge": "", "large": "", "small": "x", "many/a": "", "many/b": ""})
    os.truncate(folder / "data/huge", 50 << 30)
    os.truncate(folder / "large", 100 << 20)
    with pytest.raises(InvalidError, match=r"limit of 256MB. The largest files are data/huge \(50GB\), large \(100MB"):
        Command(["true"], upload=folder)
    monkeypatch.setattr(packing, "MAX_FILES", 3)
    with pytest.raises(InvalidError, match=r"has 4 files, over the limit of 3. Most are in many \(3\)"):
        Command(["true"], upload=write(folder, {".gitignore": "data\nlarge\n.gitignore"}))


def test_stored_settings_never_read_a_path(tmp_path):
    with pytest.raises(InvalidError, match="has not been uploaded"):
        BatchJob(command=["true"], upload=str(tmp_path)).to_command()


def test_requirements_take_along_what_they_name_by_relative_paths(tmp_path):
    lines = [
        "\ufeffnumpy >= 1 # comment",
        "-r more/base.txt",
        "--find-links='wheels'",
        "-e ./lib[fast] ; os_name == 'posix'",
        "b @ file:./wheels/b-1.0-py3-none-any.whl ; os_name == 'posix' \\\r\n --hash=sha256:0",
        "c @ https://example.invalid/c.whl",
        "d @ /on/the/agent/d.whl",
        "-f /on/the/agent",
        "--index-url https://example.invalid/simple",
    ]
    files = {"r.txt": "\r\n".join(lines), "more/base.txt": "-c ../pins.txt", "pins.txt": "x==1", "lib/setup.py": ""}
    top = write(tmp_path / "in", files | {"wheels/.gitignore": "*"})
    name = wheel(top / "wheels", "b", "").name
    upload = Upload.of_requirements(top / "r.txt")
    found = {path: it for path, (_, it) in tree(unpacked(upload, tmp_path / "out")).items() if it is not None}
    assert found.keys() == {"requirements.txt", ".0.txt", ".1.txt", f".2/{name}", ".3/setup.py", f".4/{name}"}
    assert found["requirements.txt"].decode().splitlines() == [
        "numpy >= 1",
        "-r .0.txt",
        "--find-links ./.2",
        "./.3[fast] ; os_name == 'posix'",
        f"b @ ./.4/{name} ; os_name == 'posix'   --hash=sha256:0",
        *lines[-4:],
    ]
    assert Upload.of_requirements(write(top, {"main.py": "edited"}) / "r.txt") == upload
    wheel(top / "wheels", "b", "edited")
    assert Upload.of_requirements(top / "r.txt") != upload
    for text, cause in {"-r r.txt": "includes itself", "./gone": "'./gone', which does not exist"}.items():
        with pytest.raises(InvalidError, match=cause):
            Upload.of_requirements(write(top, {"r.txt": text}) / "r.txt")


@pytest.mark.parametrize(
    "members",
    [
        [(1, b"..", FOLDER), (2, b"file", FILE)],
        [(1, b"../file", FILE)],
        [(1, b"link", LINK, b"../outside"), (2, b"file", FILE)],
        [(1, b"link", LINK, b"../outside"), (1, b"link", FOLDER), (2, b"file", FILE)],
        [(1, b"earlier", FOLDER), (2, b"file", FILE)],
        [(0, b"second", FILE)],
        [(1, b"device", stat.S_IFCHR | 0o666)],
    ],
)
def test_nothing_is_written_outside_the_target(tmp_path, members):
    write(tmp_path, {"outside/": "", "target/": ""})
    (tmp_path / "target/earlier").symlink_to("../outside")
    data = b"".join(archive.member(*it) for it in [(0, b"", FOLDER), *members])
    with pytest.raises((InvalidError, OSError)):
        unpack(archive.START + data + archive.END, tmp_path / "target", overwrites=True)
    assert [it for it in tree(tmp_path) if not it.startswith("target")] == ["outside"]


def test_a_file_replaces_a_link_and_a_cut_archive_is_noticed(tmp_path):
    (write(tmp_path, {"precious": "kept"}) / "target").symlink_to("precious")
    data = archive.START + archive.member(0, b"", FILE, b"new")
    with pytest.raises(InvalidError, match="cut short"):
        unpack(data, tmp_path / "target", overwrites=True)
    assert [(tmp_path / name).read_text() for name in ("precious", "target")] == ["kept", "new"]
