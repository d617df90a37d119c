"""What real tasks cost on one machine, with default isolation: launching short ones, and keeping idle ones."""

import argparse
import os
import platform
import signal
import statistics
import subprocess
import sys
import time

import psutil

RUN = [sys.executable, "-m", "offerd", "run", "--local", "--cpus", "0.1", "--mem", "32"]
ROLES = {
    "master": "master",
    "agent": "agent",
    "supervisor/__main__.py": "supervisor",
    "offerd.local.launcher": "launcher",
    "holder.py": "holder",
}
SETTLING_SECONDS = 5
START_TIMEOUT_SECONDS = 300


def timed(command: list[str], given: bytes = b"") -> float:
    started = time.perf_counter()
    subprocess.run(command, input=given, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def launches(count: int, rounds: int) -> None:
    """`xargs` and offerd take turns, so that a busy moment slows both."""
    xargs, ours = [], []
    for _ in range(rounds):
        xargs.append(timed(["xargs", "-P2", "-n1", "true"], b"x\n" * count))
        ours.append(timed([*RUN, "--count", str(count), "--", "true"]))
    print(f"{count} tasks of `true`, median of {rounds} (range)")
    for name, times in {"xargs -P2": xargs, "offerd run": ours}.items():
        print(f"  {name:12}{statistics.median(times):7.2f} s  ({min(times):.2f} to {max(times):.2f})")
    print(f"  {'ratio':12}{statistics.median(ours) / statistics.median(xargs):7.2f}")


def sleepers(count: int, seconds: float) -> None:
    resources = f"--resources=cpus:{count};mem:{32 * count}"
    with subprocess.Popen([*RUN, resources, "--count", str(count), "--", "sleep", "86400"]) as client:
        try:
            processes = once_all_sleep(psutil.Process(client.pid), count)
            time.sleep(SETTLING_SECONDS)
            followed = cpu_shares(processes, seconds)
            client.send_signal(signal.SIGSTOP)  # The client then is a framework that asks for nothing.
            idle = cpu_shares(processes, seconds)
            rows = {name: (*megabytes(process), idle[name], followed[name]) for name, process in processes.items()}
        finally:
            client.send_signal(signal.SIGCONT)
            client.send_signal(signal.SIGINT)
    on_the_agent = ["agent", "supervisor", "reaper", "holder"]
    sums = {"on the agent": on_the_agent, "with master": ["master", *on_the_agent], "all": rows}
    totals = {title: map(sum, zip(*map(rows.get, names), strict=True)) for title, names in sums.items()}
    print(f"{count} sleeping tasks; % of a core over {seconds:g} s, idle and while `offerd run` follows their output")
    print(f"{'':14}", *(f"{title:>9}" for title in ("RSS, MB", "PSS, MB", "idle", "followed")))
    for name, row in (rows | totals).items():
        print(f"  {name:12}", *(f"{value:9.1f}" for value in row))


def once_all_sleep(client: psutil.Process, count: int) -> dict[str, psutil.Process]:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while sum(process.name() == "sleep" for process in client.children(recursive=True)) < count:
        if time.monotonic() > deadline or client.status() == psutil.STATUS_ZOMBIE:
            sys.exit("The tasks did not all start.")
        time.sleep(1)
    commands = {process: process.cmdline() for process in client.children(recursive=True)}
    found = {
        role: process
        for mark, role in ROLES.items()
        for process, words in commands.items()
        if any(word.endswith(mark) for word in words[1:5])
    }
    return found | {"reaper": found["supervisor"].parent(), "offerd run": client}


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])  # This includes its ended children.


def cpu_shares(processes: dict[str, psutil.Process], seconds: float) -> dict[str, float]:
    before = {name: cpu_seconds(process) for name, process in processes.items()}
    time.sleep(seconds)
    return {name: 100 * (cpu_seconds(process) - before[name]) / seconds for name, process in processes.items()}


def megabytes(process: psutil.Process) -> tuple[float, float]:
    """RSS counts the libraries that processes share once for each, and PSS shares them out."""
    memory = process.memory_full_info()
    return memory.rss / 2**20, memory.pss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=2000, help="how many short tasks; 0 to skip")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sleepers", type=int, default=1000, help="how many idle tasks; 0 to skip")
    parser.add_argument("--seconds", type=float, default=30, help="how long to watch the idle ones")
    options = parser.parse_args()
    user = "root" if os.geteuid() == 0 else "not root, so perhaps without cgroups"
    print(f"Python {platform.python_version()} ({sys.base_prefix}), {os.cpu_count()} cores, {user}")
    if options.launches:
        launches(options.launches, options.rounds)
    if options.sleepers:
        sleepers(options.sleepers, options.seconds)


if __name__ == "__main__":
    main()
