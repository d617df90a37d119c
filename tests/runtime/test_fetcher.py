import gzip
import io
import signal
import ssl
import tarfile
import zipfile

import psutil
import pytest
import trustme

from harness.cluster import is_running

from .machine import needs_root, shell
from .web import serving


def fetching(script, *uris):
    return shell(script, uris=[{"value": str(uri)} if not isinstance(uri, dict) else uri for uri in uris])


def tar(*members, compression=""):
    """Each member is a name with its content, or with the type and the target of a link."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, *rest in members:
            member, content = tarfile.TarInfo(name), b""
            if len(rest) == 1:
                content, member.size, member.mode = rest[0], len(rest[0]), 0o4755
            else:
                member.type, member.linkname = rest
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(name, content, mode=0o755):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        (member := zipfile.ZipInfo(name)).external_attr = mode << 16
        archive.writestr(member, content)
    return buffer.getvalue()


def test_files_come_from_paths_and_the_web(start, web, public):
    (public / "a b").write_text("path\n")
    web.files |= {"/tool": b"#!/bin/sh\necho tool", "/é x": b"odd\n"}
    command = fetching(
        "cat 'a b' url relative file moved private 'é x'; bin/run",
        public / "a b",
        {"value": f"file://{public}/a b", "output_file": "url"},
        {"value": "a b", "output_file": "relative"},
        f"{web.url}/file?token=1",
        f"{web.url}/moved",
        f"{web.url.replace('://', '://me:p%40ss@')}/private",
        f"{web.url}/é x",
        {"value": f"{web.url}/tool", "executable": True, "output_file": "bin/run"},
    )
    output = start(frameworks_home=public).run(command)
    assert output.split() == ["path", "path", "path", "content", "content", "secret", "odd", "tool"]


def test_https_is_verified(start, web, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(context) as secure:
        assert "CERTIFICATE_VERIFY_FAILED" in start().refusal(fetching("true", f"{secure.url}/file"))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert start().run(fetching("cat file", f"{secure.url}/file")) == "content\n"


def test_other_schemes_go_through_fsspec(machine, tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    (tmp_path / "plugin.py").write_text(
        "import io, fsspec\n"
        "class Echo(fsspec.AbstractFileSystem):\n"
        "    protocol = 'echo'\n"
        "    def _open(self, path, **_): return io.BytesIO(path.encode())\n"
    )
    (metadata := tmp_path / "plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugin\n")
    (metadata / "entry_points.txt").write_text("[fsspec.specs]\necho = plugin.Echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert machine.run(fetching("cat key", "echo://bucket/key")) == "bucket/key"


def test_archives_are_extracted_by_their_suffix(machine, web):
    links = [("env/python", tarfile.SYMTYPE, "/bin/sh"), ("lib64", tarfile.SYMTYPE, "env"), ("lib64/in", b"in\n")]
    web.files |= {
        "/a.tar.gz": tar(("./d/run", b"echo tgz\n"), ("same", tarfile.LNKTYPE, "d/run"), *links, compression="gz"),
        "/b.tar.xz": tar(("x", b"xz\n"), compression="xz"),
        "/c.zip": zipped("z/run", "echo zip\n"),
        "/plain.gz": gzip.compress(b"gz\n"),
        "/whole.tar": tar(("never", b"")),
    }
    uris = [f"{web.url}/{name}" for name in ("a.tar.gz", "b.tar.xz", "c.zip", "plain.gz")]
    script = "env/python same; z/run; cat x plain env/in; stat -c %a d/run; ls never a.tar.gz whole.tar; true"
    output = machine.run(fetching(script, *uris, {"value": f"{web.url}/whole.tar", "extract": False}))
    assert output.split() == ["tgz", "zip", "xz", "gz", "in", "755", "a.tar.gz", "whole.tar"]


def test_archive_that_reaches_outside_fails_the_task(machine, web, public):
    (outside := public / "outside").mkdir()
    (outside / "kept").write_text("kept")
    archives = {
        "up.tar": tar(("../escaped", b"x")),
        "absolute.tar": tar((f"{outside}/escaped", b"x")),
        "through.tar": tar(("link", tarfile.SYMTYPE, str(outside)), ("link/escaped", b"x")),
        "hard.tar": tar(("link", tarfile.SYMTYPE, str(outside)), ("mine", tarfile.LNKTYPE, "link/kept")),
        "up.zip": zipped("../escaped", "x"),
    }
    for name, content in archives.items():
        web.files[f"/{name}"] = content
        assert "reaches outside the sandbox" in machine.refusal(fetching("true", f"{web.url}/{name}")), name
    web.files["/over.tar"] = tar(("link", tarfile.SYMTYPE, f"{outside}/kept"), ("link", b"new"))
    assert machine.run(fetching("cat link", f"{web.url}/over.tar")) == "new"
    assert list(public.rglob("escaped")) == []
    assert (outside / "kept").read_text() == "kept"


def test_failures_name_the_uri_and_the_cause(start, web):
    machine, login = start(fetcher_stall_timeout="1secs"), web.url.replace("://", "://me:hunter2@")
    web.files["/bad.tgz"] = b"not an archive"
    cases = {
        f"cannot fetch '{web.url}/absent': HTTP Error 404": f"{login}/absent?token=hunter2",
        "closed with 96 bytes to go": f"{web.url}/cut",
        "nothing arrived for 1 s (--fetcher_stall_timeout)": f"{web.url}/hang",
        "could not be opened": f"{web.url}/bad.tgz",
        "set output_file": f"{web.url}/",
        "reaches outside": {"value": f"{web.url}/file", "output_file": "../file"},
        "--frameworks_home": "relative",
        "not a regular file": "/dev/zero",
        "needs fsspec": "unheard-of://x/y",
    }
    keys = {cause: machine.launch(fetching("true", uri)) for cause, uri in cases.items()}
    for cause, key in keys.items():
        report = machine.ended(key)
        assert (report.pid, report.status) == (0, None)
        assert cause in report.error
        assert "hunter2" not in report.error


@needs_root
def test_it_reads_and_writes_as_the_tasks_user(machine, web, public):
    (secret := public / "secret").write_text("secret")
    secret.chmod(0o600)
    cached = {"value": str(secret), "cache": True}
    assert machine.run(fetching("cat secret", cached)) == "secret"
    assert "Permission denied" in machine.refusal(fetching("true", cached), user="nobody")
    web.files["/a.tar.bz2"] = tar(("d/f", b""), compression="bz2")
    web.files["/b.zip"] = zipped("é", "")
    command = fetching("stat -c %U a.tar.bz2 d d/f é", f"{web.url}/a.tar.bz2", f"{web.url}/b.zip")
    assert machine.run(command, user="nobody").split() == ["nobody"] * 4


def test_cache_downloads_once_and_stays_within_its_size(start, web):
    machine = start(fetcher_cache_size="25KB")
    web.files |= {"/a.tar": tar(("a", b"a")), "/b": b"b" * 10_000, "/c": b"c" * 10_000, "/big": b"x" * 30_000}

    def cached(*names, script="ls"):
        return fetching(script, *({"value": f"{web.url}/{name}", "cache": True} for name in names))

    keys = [machine.launch(cached("a.tar")) for _ in range(3)]
    assert {machine.ended(key).status for key in keys} == {0}
    assert {machine.read(key) for key in keys} == {"a\nstderr\nstdout\n"}
    assert (
        machine.run(cached("b", "a.tar", "c", "big", "a.tar", "c", "big", "b", script="cat b c big | wc -c"))
        == "50000\n"
    )
    assert web.hits == {"/a.tar": 1, "/b": 2, "/c": 1, "/big": 2}
    assert sum(path.stat().st_size for path in (machine.work_dir / "fetch/downloads").iterdir()) <= 25 << 10


def test_hung_fetch_outlasts_the_agent_and_a_kill_ends_it(machine, web):
    key = machine.launch(fetching("touch ran", f"{web.url}/hang"))
    machine.until(lambda: web.hits["/hang"])
    [fetcher] = psutil.Process(machine.host.supervisor.pid).children()
    machine.disconnect()
    machine.connect()
    assert (machine.reports[key].running, machine.reports[key].pid) == (True, 0)
    machine.host.signal(key, signal.SIGTERM)
    assert machine.ended(key).status == signal.SIGKILL
    assert not is_running(fetcher.pid)
    assert not (machine.sandbox(key) / "ran").exists()
    machine.until(lambda: not any((machine.work_dir / "launches").iterdir()))
    assert machine.cgroups() == []


def test_modes_and_times_are_kept(machine, web, public):
    for name, mode in {"tool": 0o4755, "key": 0o600, "cached": 0o750}.items():
        (public / name).write_text("x")
        (public / name).chmod(mode)
    with tarfile.open(public / "a.tar", "w") as archive, zipfile.ZipFile(public / "b.zip", "w") as zip_file:
        for name, mode in {".": 0o777, "closed": 0o700, "closed/fixed": 0o555, "closed/fixed/file": 0o640}.items():
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.mtime = tarfile.REGTYPE if "file" in name else tarfile.DIRTYPE, mode, 7
            archive.addfile(member)
        zip_file.mkdir("zipped", 0o710)
    cached = {"value": str(public / "cached"), "cache": True}
    uris = [*(public / name for name in ("tool", "key", "a.tar", "b.zip")), cached, cached, f"{web.url}/file"]
    script = "stat -c %a tool key cached file . closed closed/fixed closed/fixed/file zipped; stat -c %Y closed"
    assert " ".join(machine.run(fetching(script, *uris)).split()) == "755 600 750 644 750 700 555 640 710 7"
