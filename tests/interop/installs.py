"""Installs real clients on first use, and keeps them in ~/.cache/offerd-interop."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CACHE = Path.home() / ".cache" / "offerd-interop"
CLIENTS = Path(__file__).with_name("clients")
DEBIAN_GOPATH = Path("/usr/share/gocode")


def interpreter(version):
    """The one that INTEROP_PYTHON_3_10 or the like names, or else one on PATH, or else one of pyenv's."""
    name, setting = f"python{version}", f"INTEROP_PYTHON_{version.replace('.', '_')}"
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in [os.environ.get(setting), shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")]:
        if candidate and subprocess.run([candidate, "-c", ""], capture_output=True, check=False).returncode == 0:
            return candidate
    return pytest.skip(f"there is no {name}; name one in {setting}")


def environment(version, *requirements):
    """The `bin` folder of a virtual environment with these packages."""

    def install(folder):
        subprocess.run([interpreter(version), "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *requirements], check=True)

    return _cached(install, version, *requirements) / "bin"


def user_base(version, *requirements):
    """A PYTHONUSERBASE with these packages, for a Python that has no `venv`."""

    def install(folder):
        command = [interpreter(version), "-m", "pip", "install", "--quiet", "--user", "--ignore-installed"]
        subprocess.run([*command, *requirements], env=os.environ | {"PYTHONUSERBASE": str(folder)}, check=True)

    return _cached(install, version, *requirements)


def from_wheel(folder):
    """The `bin` folder of a new virtual environment that has offerd from a wheel, and borrows its dependencies."""
    python, checkout = folder / "bin" / "python", Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=checkout, check=True)
    install = "pip", "install", "--quiet", "--no-deps", "--no-index", "--python", python, *folder.glob("*.whl")
    subprocess.run([sys.executable, "-m", "uv", *install], check=True)
    (next(folder.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python.parent


def spark_home():
    return next(environment("3.11", "pyspark==3.5.10").parent.glob("lib/*/site-packages/pyspark"))


def flink_home():
    """One package has Flink's jars, and the other its scripts. None of their Python is run."""
    requirements = "apache-flink-libraries==1.13.6", "apache-flink==1.13.6"

    def install(folder):
        options = "--quiet", "--no-compile", "--no-deps", "--python-version=3.8", f"--target={folder}"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements], check=True)

    return _cached(install, *requirements) / "pyflink"


def go_program(name):
    """One of ours in clients/, built on Debian's mesos-go."""
    if not (shutil.which("go") and (DEBIAN_GOPATH / "src/github.com/mesos/mesos-go").exists()):
        pytest.skip("needs: apt-get install golang-go golang-github-mesos-mesos-go-dev")
    settings = os.environ | {"GO111MODULE": "off", "GOPATH": str(DEBIAN_GOPATH), "GOCACHE": str(CACHE / "go")}
    subprocess.run(["go", "build", "-o", CACHE / name, CLIENTS / f"{name}.go"], env=settings, check=True)
    return CACHE / name


def _cached(install, *key):
    folder = CACHE / hashlib.sha256(" ".join(key).encode()).hexdigest()[:16]
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        (folder / "installed").write_text(" ".join(key))
    return folder
