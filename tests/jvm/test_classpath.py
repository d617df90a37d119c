"""`offerd jvm-classpath`."""

import os
import subprocess
import zipfile

import pytest

from harness.cluster import OFFERD
from offerd.cli import main
from offerd.cli.exits import Exit

JAVA_8 = 52


def test_two_builds_at_once_make_one_jar_that_fits_an_old_mesos_and_needs_no_jdk_again(small_jar, tmp_path):
    with zipfile.ZipFile(small_jar) as new, zipfile.ZipFile(old := tmp_path / "mesos: old.jar", "w") as archive:
        for name in new.namelist():
            if "Operation" not in name and "/scheduler/" not in name:
                archive.writestr(name, new.read(name))
    command, variables = [*OFFERD, "jvm-classpath", old], os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    builds = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = {build.communicate()[0] for build in builds}
    [jar] = (tmp_path / "offerd" / "jvm").iterdir()
    assert printed == {f"{jar}\n"}
    with zipfile.ZipFile(jar) as archive:
        assert not [name for name in archive.namelist() if "Protos" in name]
        driver = archive.read("org/apache/mesos/MesosSchedulerDriver.class")
    assert int.from_bytes(driver[6:8]) == JAVA_8
    assert (b"launchTasks" in driver, b"Operation" in driver, b"OfferConstraints" in driver) == (True, False, False)
    assert subprocess.check_output(command, env=variables | {"PATH": "", "JAVA_HOME": ""}, text=True) in printed


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs the command without a JDK, and gives its exit code and its complaint."""
    for name in "XDG_CACHE_HOME", "PATH", "JAVA_HOME":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run(jar):
        code, printed = main(["jvm-classpath", str(jar)]), capsys.readouterr()
        assert not printed.out
        return f"{Exit(code).name} {printed.err}"

    return run


def test_a_wrong_jar_is_named(refusal, tmp_path):
    jar = tmp_path / "mesos.jar"
    assert f"NOT_FOUND offerd jvm-classpath: There is no {jar}" in refusal(jar)
    assert "Is a directory" in refusal(tmp_path)
    jar.write_text("<html>")
    assert "is not a jar" in refusal(jar)
    zipfile.ZipFile(jar, "w").close()
    assert "does not have the class org.apache.mesos.Protos" in refusal(jar)


def test_a_missing_jdk_is_named(refusal, small_jar):
    assert "UNSUPPORTED offerd jvm-classpath: There is no javac" in refusal(small_jar)


def test_a_cache_that_others_can_change_is_not_used(refusal, small_jar, tmp_path):
    (home := tmp_path / "home").mkdir()
    home.chmod(0o777)
    assert "no javac" in refusal(small_jar)
    assert not list(home.iterdir())
    (spare := tmp_path / f"offerd-jvm-{os.geteuid()}").chmod(0o1777)
    assert f"{home}: another user can change it; {spare}: another user can change it" in refusal(small_jar)
    spare.rmdir()
    spare.symlink_to(tmp_path)
    assert "no safe place" in refusal(small_jar)
    if os.geteuid() == 0:
        home.chmod(0o755)
        os.chown(home, 12345, 0)
        assert "no safe place" in refusal(small_jar)
