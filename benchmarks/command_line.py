"""What each command costs on a large cluster: the median CPU time of the command, and of the master for it."""

import argparse
import asyncio
import os
import resource
import shlex
import statistics
import subprocess
import sys
import time

from load.cluster import Cluster
from load.workloads.large import populate

OFFERD = [sys.executable, "-m", "offerd"]


def run(line: str, master: str) -> tuple[float, float, str]:
    """CPU seconds, wall seconds and output. A line that ends in a tab is completed, and not run."""
    environment = os.environ | {"OFFERD_MASTER": master}
    if line.endswith("\t"):
        typed, line = f"offerd {line[:-1]}", ""
        environment |= {"_ARGCOMPLETE": "1", "COMP_LINE": typed, "COMP_POINT": str(len(typed))}
        environment["_ARGCOMPLETE_STDOUT_FILENAME"] = "/dev/stdout"
    cpu, wall = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    done = subprocess.run([*OFFERD, *shlex.split(line)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"offerd {line}: {done.stderr}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu, time.perf_counter() - wall, done.stdout


async def main(agents: int, repeats: int) -> None:
    async with Cluster(shlex.join([*OFFERD, "master", "--no-jobs"]), seed=1) as cluster:
        await populate(cluster, agents, ["nobody"] * 20)
        master = f"127.0.0.1:{cluster.port}"
        task = (await asyncio.to_thread(run, "ps -q -n 1", master))[2].strip()
        lines = ["--help", "ps", f"ps {task}", f"ps --search {task}", "ps --agent node7.", "ps --json"]
        lines += ["agents", "agents node7.", "frameworks", "roles", "reserve", f"logs {task[:-1]}\t", "drain node7\t"]
        print(f"{'offerd':40}{'CPU s':>8}{'master s':>10}{'wall s':>8}{'lines':>8}")
        for line in lines:
            with cluster.meter() as spent:
                cpus, walls, outputs = zip(
                    *[await asyncio.to_thread(run, line, master) for _ in range(repeats)], strict=True
                )
            figures = f"{statistics.median(cpus):8.3f}{spent.cpu / repeats:10.3f}{statistics.median(walls):8.2f}"
            print(f"{line.replace(chr(9), '<TAB>'):40}{figures}{len(outputs[0].splitlines()):8}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=5000, help="each has 20 tasks")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    asyncio.run(main(options.agents, options.repeats))
