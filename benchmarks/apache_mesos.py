#!/usr/bin/env python3
"""Run the real Apache Mesos 1.11.0 on loopback, as an oracle and as a benchmark peer.

    apache_mesos.py master --port=5050 --work_dir=DIR [--agents=N] [--any_mesos_flag=VALUE ...]
    apache_mesos.py agent  --port=5051 --work_dir=DIR --master=127.0.0.1:5050 [--flag=VALUE ...]
    apache_mesos.py library        # install only, and print the path of the shared object

Apache's own `mesos.scheduler` package on PyPI is an -O2 build that holds the whole master,
allocator and agent. This script installs it once under ~/.cache/apache-mesos-reference and starts
its in-process cluster. It needs Linux on x86-64, gcc, and Debian's libsvn1, libapr1 and libsasl2-2.

Limits: no TLS, no ZooKeeper, no web UI files and no URI fetcher. Agents run tasks that bring their
own executor (`TaskInfo.executor`); Mesos's command and default executors are not in the package.
"""

import ctypes
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HOME = Path.home() / ".cache" / "apache-mesos-reference"
LIBRARY = HOME / "_scheduler.so"
SHA256 = "84d7ee9af27e912636b139de40257df1ee4f56c201de6bba834278aa1e8fd64c"
# Libraries that the 2020 build links and never calls while TLS and fetching are off.
ABSENT = {"OPENSSL": ["libssl.so.1.0.0", "libcrypto.so.1.0.0"], "CURL": ["libcurl.so.4"]}

NEW_FRAMEWORK_INFO = "_ZN5mesos13FrameworkInfoC1Ev"
NEW_DRIVER = (
    "_ZN5mesos20MesosSchedulerDriverC1EPNS_9SchedulerERKNS_13FrameworkInfoE"
    "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)
INITIALIZE = "_ZN7process10initializeERK6OptionINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEES9_S9_"
NEW_UPID = "_ZN7process4UPIDC1EPKc"
ELECT_SELF = "_ZN5mesos6master8detector24StandaloneMasterDetector7appointERK6OptionINS_10MasterInfoEE"
FOLLOW = "_ZN5mesos6master8detector24StandaloneMasterDetector7appointERKN7process4UPIDE"
DETECTOR_FROM_FOLLOW = 0x4CEC1B8 - 0x24BB3F0


def install() -> None:
    if LIBRARY.exists():
        return
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # The package's version is not PEP 440 and it has no setup.py: only an old pip finds it,
        # and that pip unpacks it and then fails, which is all that is needed.
        subprocess.run([sys.executable, "-m", "venv", f"{scratch}/env"], check=True)
        pip = [f"{scratch}/env/bin/python", "-m", "pip", "-q"]
        subprocess.run([*pip, "install", "pip==23.2.1"], check=True, capture_output=True)
        wanted = "mesos.scheduler===1.11.0.linux-x86_64"
        download = subprocess.run(
            [*pip, "download", "--no-deps", "--no-clean", "-d", scratch, wanted],
            env={**os.environ, "TMPDIR": scratch},
            capture_output=True,
            text=True,
        )
        found = next(Path(scratch).rglob("_scheduler.so"), None)
        if found is None or hashlib.sha256(found.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"could not get {wanted}:\n{download.stderr}")
        build_placeholders(found)
        shutil.move(found, LIBRARY)


def build_placeholders(library: Path) -> None:
    """Satisfy the loader with functions that abort if they are ever called."""
    listing = subprocess.check_output(["nm", "-D", "-u", library], text=True)
    symbols = [line.split()[-1].partition("@")[::2] for line in listing.splitlines()]

    def build(name: str, wanted: list[tuple[str, str]]) -> None:
        source = "".join(f"void {symbol}(void) {{ __builtin_abort(); }}\n" for symbol, _ in wanted)
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", HOME / name, f"-Wl,-soname,{name}"]
        if versions := {version for _, version in wanted if version}:
            script = HOME / "versions.map"
            script.write_text(
                "".join(
                    f"{version} {{ {' '.join(f'{s};' for s, v in wanted if v == version)} }};\n" for version in versions
                )
            )
            command.append(f"-Wl,--version-script={script}")
        subprocess.run(command, input=source, text=True, check=True)

    for prefix, names in ABSENT.items():
        for name in names:
            build(name, [entry for entry in symbols if entry[1].startswith(prefix)])
    build("libpython2.so", [(s, "") for s, _ in symbols if s.startswith(("PyInt", "PyString", "Py_Init"))])


def load() -> ctypes.CDLL:
    for name in [*ABSENT["OPENSSL"], *ABSENT["CURL"], "libpython2.so"]:
        ctypes.CDLL(str(HOME / name), os.RTLD_GLOBAL if "python" in name else os.RTLD_LOCAL)
    return ctypes.CDLL(str(LIBRARY))


def std_string(text: str, *prefix: int) -> ctypes.Array:
    """A C++ string; with the prefix 0, an `Option<string>` that holds one."""
    strdup = ctypes.CDLL(None).strdup
    strdup.restype = ctypes.c_void_p
    words = (*prefix, strdup(text.encode()), len(text), len(text), 0)
    return (ctypes.c_uint64 * len(words))(*words)


def start_cluster(mesos: ctypes.CDLL, actor: str, realm: str) -> None:
    """Construct, and never start, a driver for the master "local": that launches the cluster."""
    mesos[INITIALIZE](*(std_string(s, 0) for s in (actor, f"{realm}-readwrite", f"{realm}-readonly")))
    calloc = ctypes.CDLL(None).calloc
    calloc.restype = ctypes.c_void_p
    info, driver = (ctypes.c_void_p(calloc(1, 4096)) for _ in range(2))
    mesos[NEW_FRAMEWORK_INFO](info)
    mesos[NEW_DRIVER](driver, None, info, std_string("local"))


def start_agents_of(mesos: ctypes.CDLL, master: str) -> None:
    """Start the cluster with its own master never elected, and point the agents at another."""

    def address(symbol: str) -> int:
        return ctypes.cast(mesos[symbol], ctypes.c_void_p).value

    elect = address(ELECT_SELF)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(elect & ~4095), 4096, 7)
    ctypes.memmove(elect, b"\xc3", 1)  # x86-64 `ret`
    start_cluster(mesos, "slave(1)", "mesos-agent")
    upid = ctypes.create_string_buffer(1024)
    mesos[NEW_UPID](upid, f"master@{master}".encode())
    mesos[FOLLOW](ctypes.c_void_p.from_address(address(FOLLOW) + DETECTOR_FROM_FOLLOW), upid)


def launch_container() -> None:
    """Stand in for `mesos-containerizer launch`, the helper that the agent runs for each executor."""
    os.close(int(os.environ["MESOS_CONTAINERIZER_PIPE_WRITE"]))
    os.read(int(os.environ["MESOS_CONTAINERIZER_PIPE_READ"]), 1)
    info = json.loads(os.environ["MESOS_CONTAINERIZER_LAUNCH_INFO"])
    command = info["command"]
    environment = {v["name"]: v.get("value", "") for v in info["environment"]["variables"]}
    os.chdir(info["working_directory"])
    if command.get("shell", True):
        os.execve("/bin/sh", ["sh", "-c", command["value"]], environment)
    os.execvpe(command["value"], command.get("arguments") or [command["value"]], environment)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in ("master", "agent", "library", "launch"):
        sys.exit(__doc__)
    mode = sys.argv[1]
    flags = {k: v if given else "true" for k, given, v in (a[2:].partition("=") for a in sys.argv[2:])}
    if mode == "launch":
        launch_container()
    install()
    if mode == "library":
        return print(LIBRARY)

    work_dir = Path(flags.pop("work_dir", None) or tempfile.mkdtemp(prefix="apache-mesos-"))
    helpers = work_dir / "helpers"
    helpers.mkdir(parents=True, exist_ok=True)
    launcher = helpers / "mesos-containerizer"
    launcher.write_text(f'#!/bin/sh\nexec {sys.executable} {Path(__file__).resolve()} "$@"\n')
    launcher.chmod(0o755)
    master = flags.pop("master", None)
    os.environ["LIBPROCESS_IP"] = "127.0.0.1"
    os.environ["LIBPROCESS_PORT"] = flags.pop("port", "5050" if mode == "master" else "5051")
    flags = {
        "work_dir": str(work_dir),
        "num_slaves": flags.pop("agents", "0" if mode == "master" else "1"),
        "hostname": "localhost",
        "launcher": "posix",
        "isolation": "posix/cpu,posix/mem",
        "launcher_dir": str(helpers),
        "systemd_enable_support": "false",
        **flags,
    }
    os.environ.update({f"MESOS_{name.upper()}": value for name, value in flags.items()})

    if mode == "master":
        start_cluster(load(), "master", "mesos-master")
    else:
        start_agents_of(load(), master or sys.exit("an agent needs --master=IP:PORT"))
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_DFL)
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
