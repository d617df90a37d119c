"""Builds the classes in `java/` for one Mesos jar, and keeps the result in the user's cache.

The compiler is given the jar's interfaces, but empty stand-ins for its messages. So it needs no protobuf, which a plain
Mesos jar lacks and a shaded one has renamed. Lines between `// #if CLASS` and `// #endif` are left out if the jar does
not have that class, since reflection fails on a driver with a method that names a missing one.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from offerd.jvm.channel import PROTOCOL
from offerd.model.errors import InvalidError, NotFoundError, UnsupportedError
from offerd.runtime.filesystem.trees import remove_tree

SOURCES = Path(__file__).with_name("java")
_PACKAGE = "org.apache.mesos."
_NEEDED = ("Protos", "Scheduler", "SchedulerDriver", "Executor", "ExecutorDriver")
_CONDITION = re.compile(r"^ *// #if (\S+)\n.*?// #endif\n", re.MULTILINE | re.DOTALL)
_STAND_INS = {
    "org/apache/mesos/Protos.java": """package org.apache.mesos;
        public class Protos {
          public enum Status { DRIVER_NOT_STARTED, DRIVER_RUNNING, DRIVER_ABORTED, DRIVER_STOPPED }
          public static class Offer { public static class Operation {} }
          public static class Credential {}  public static class ExecutorID {}  public static class ExecutorInfo {}
          public static class Filters {}     public static class FrameworkID {} public static class FrameworkInfo {}
          public static class MasterInfo {}  public static class OfferID {}     public static class Request {}
          public static class SlaveID {}     public static class SlaveInfo {}   public static class TaskID {}
          public static class TaskInfo {}    public static class TaskStatus {}
        }""",
    "org/apache/mesos/scheduler/Protos.java": """package org.apache.mesos.scheduler;
        public class Protos { public static class OfferConstraints {} }""",
}


def driver_jar(mesos_jar: Path) -> Path:
    """The jar to put in front of `mesos_jar`. It is built unless the cache has it."""
    classes = _mesos_classes(mesos_jar)
    sources = {
        str(file.relative_to(SOURCES)): _CONDITION.sub(lambda it: it[0] if it[1] in classes else "", file.read_text())
        for file in sorted(SOURCES.rglob("*.java"))
    }
    sources["offerd/jvm/Build.java"] = f"""package offerd.jvm;
        final class Build {{ static final String PROTOCOL = "{PROTOCOL}", PYTHON = {json.dumps(sys.executable)}; }}"""
    digest = hashlib.sha256(repr((sources, _STAND_INS, classes)).encode()).hexdigest()
    jar = _cache() / f"offerd-driver-{digest[:16]}.jar"
    if not jar.exists():
        try:  # Builds that run at once each have a folder of their own, and put a whole jar in place.
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(remove_tree, folder := Path(tempfile.mkdtemp(dir=jar.parent)))
                _pack(_compile(sources, mesos_jar, folder), folder / jar.name).replace(jar)
        except OSError as error:
            raise InvalidError(f"Cannot build the classes in {jar.parent}: {error}.") from None
    return jar


def _mesos_classes(jar: Path) -> dict[str, int]:
    """The checksum of each of Mesos's classes, by name."""
    try:
        with zipfile.ZipFile(jar) as archive:
            found = {it.filename.removesuffix(".class").replace("/", "."): it.CRC for it in archive.infolist()}
    except FileNotFoundError:
        raise NotFoundError(f"There is no {jar}. Give the framework's Mesos jar, such as mesos-1.4.3.jar.") from None
    except OSError as error:
        raise InvalidError(f"Cannot read {jar} as a jar: {error.strerror}.") from None
    except zipfile.BadZipFile:
        raise InvalidError(f"{jar} is not a jar. Give the framework's Mesos jar, such as mesos-1.4.3.jar.") from None
    if missing := [name for name in _NEEDED if _PACKAGE + name not in found]:
        raise InvalidError(
            f"{jar} does not have the class {_PACKAGE}{missing[0]}. "
            "Give the jar that does: mesos-VERSION.jar, or one that bundles the framework with its dependencies."
        )
    return {name: checksum for name, checksum in found.items() if name.startswith(_PACKAGE)}


def _cache() -> Path:
    """A folder that only this user and root can change. A task's account often has no home."""
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")  # noqa: PTH111  `Path` would raise.
    causes = []
    for folder in Path(home, "offerd", "jvm"), Path(tempfile.gettempdir(), f"offerd-jvm-{os.geteuid()}"):
        try:
            return _own_folder(folder)
        except OSError as error:
            causes.append(f"{error.filename}: {error.strerror}")
    raise InvalidError(
        f"There is no safe place for the classes ({'; '.join(causes)}). Set XDG_CACHE_HOME to a folder of your own."
    )


def _own_folder(folder: Path) -> Path:
    """Make the folder, and check each one on the way to it: whoever can rename one of them can replace the jar."""
    if not folder.is_absolute() or os.pathsep in str(folder := folder.parent.resolve() / folder.name):
        raise PermissionError(0, "it cannot be on a class path", str(folder))
    trusted = 0, os.geteuid(), Path("/").stat().st_uid  # In a user namespace, root's files seem to be nobody's.
    for step in *reversed(folder.parents), folder:
        if not step.is_dir():
            step.mkdir(0o755, exist_ok=True)
        found = step.lstat()
        is_open = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and (step == folder or not found.st_mode & stat.S_ISVTX)
        if is_open or found.st_uid not in trusted:
            raise PermissionError(0, "another user can change it", str(step))
    if not os.access(folder, os.W_OK):
        raise PermissionError(0, "it is not writable", str(folder))
    return folder


def _javac() -> list[str]:
    """The compiler, with its options for Java 8."""
    home = os.environ.get("JAVA_HOME")
    javac = (home and shutil.which(Path(home, "bin", "javac"))) or shutil.which("javac")
    if not javac:
        raise UnsupportedError(
            "There is no javac in $JAVA_HOME/bin or on PATH. Install a JDK of Java 8 or later, such as Debian's "
            "default-jdk-headless, or copy the jar from a machine that has one."
        )
    is_java_8 = b"javac 1." in subprocess.run([javac, "-version"], capture_output=True).stderr  # It has no --release.
    return [str(Path(javac).absolute()), "-J-XX:TieredStopAtLevel=1", "-source" if is_java_8 else "--release", "8"]


def _compile(sources: dict[str, str], mesos_jar: Path, folder: Path) -> Path:
    for root, files in ("sources", sources), ("stand-ins", _STAND_INS):
        for name, text in files.items():
            (file := folder / root / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    (folder / "mesos.jar").symlink_to(mesos_jar.absolute())  # A class path cannot hold a name with a colon.
    (classes := folder / "classes").mkdir()
    options = "-classpath mesos.jar -sourcepath stand-ins -Xprefer:source -implicit:none -proc:none -nowarn -d classes"
    command = [*_javac(), *options.split(), *(f"sources/{name}" for name in sources)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise InvalidError(
            f"{command[0]} cannot build the drivers for {mesos_jar}. They need Java 8 or later, and a jar of Mesos "
            f"0.20 to 1.11. It says: {result.stderr.strip()[:1000]}"
        )
    return classes


def _pack(classes: Path, jar: Path) -> Path:
    with jar.open("wb") as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for it in sorted(classes.rglob("*.class")):
                archive.write(it, it.relative_to(classes))
        file.flush()
        os.fsync(file.fileno())
    jar.chmod(0o644)
    return jar
