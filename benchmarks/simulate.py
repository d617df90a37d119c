"""The CPU time and the memory of `offerd simulate`, for a day of 1,000 agents and 100,000 tasks under several loads."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

AGENTS, TASKS, DAY, CPUS = 1000, 100_000, 86400, 16
FEW_SIZES = 'cpus = [1, 2, 3]\nmem = "4G"'  # Both have 2 cpus on average.
MANY_SIZES = 'cpus = { uniform = [0.5, 3.5] }\nmem = { lognormal = "4G", sigma = 0.8, max = "48G" }'


class Load(NamedTuple):
    demand: float  # The cpus that are wanted, as a part of the cluster's.
    roles: int
    sizes: str
    tasks_per_job: int = 1
    more: str = ""
    quota: bool = False
    policy: str = ""


LOADS = {
    "light": Load(0.6, 4, FEW_SIZES),
    "light_varied": Load(0.6, 200, MANY_SIZES),
    "over": Load(1.5, 4, FEW_SIZES),
    "over_sizes": Load(1.5, 4, MANY_SIZES),
    "over_roles": Load(1.5, 200, FEW_SIZES),
    "over_varied": Load(1.5, 200, MANY_SIZES),
    "quota": Load(1.5, 50, FEW_SIZES, quota=True),
    "history": Load(1.5, 50, FEW_SIZES, policy='fair_share_half_life = "1h"'),
    "gangs": Load(1.5, 10, FEW_SIZES, 20, "gang = true"),
    "offers": Load(1.5, 10, FEW_SIZES, more="offers = true"),
    "offers_sizes": Load(1.5, 10, MANY_SIZES, more="offers = true"),
    "lending": Load(1.1, 10, FEW_SIZES, more="revocable = true", quota=True),
}


def scenario(load: Load, scale: float) -> str:
    """Jobs come for a day. The simulation goes on until the last has ended, so that every task is run."""
    agents, tasks = round(AGENTS * scale), round(TASKS * scale)
    jobs, duration = tasks // load.roles // load.tasks_per_job, load.demand * agents * CPUS * DAY / (2 * tasks)
    parts = [f'[policy]\n{load.policy}\n[[agents]]\ncount = {agents}\nresources = "cpus:{CPUS};mem:64G"']
    teams = max(load.roles // 5, 1)
    for team in range(teams * load.quota):
        part = agents * CPUS // teams
        parts.append(f'[roles.team{team}]\nguarantee = "cpus:{part // 2}"\nlimit = "cpus:{part * 3 // 2}"')
    for number in range(load.roles):
        role = f"team{number % teams}/role{number}" if load.roles > 5 else f"role{number}"
        parts.append(
            f'[roles."{role}"]\nweight = {1 + number % 3}\n[[workloads]]\nrole = "{role}"\njobs = {jobs}\n'
            f"every = {{ exponential = {DAY / jobs} }}\nduration = {{ exponential = {duration} }}\n"
            f"tasks = {load.tasks_per_job}\n{load.sizes}\n{load.more}"
        )
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=f"default: all of {', '.join(LOADS)}")
    parser.add_argument("--scale", type=float, default=1, help="of agents and tasks")
    parser.add_argument("--seed", default="1")
    options = parser.parse_args()
    if unknown := set(options.loads) - set(LOADS):
        parser.error(f"there is no load {min(unknown)!r}; choose from {', '.join(LOADS)}")
    print(f"{'load':<14}{'started':>9}{'cpus used':>11}{'p95 wait':>10}{'CPU s':>8}{'MB':>6}")
    for name in options.loads or LOADS:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "day.toml")).write_text(scenario(LOADS[name], options.scale))
            command = [sys.executable, "-m", "offerd", "simulate", str(file), "--json", "--seed", options.seed]
            with subprocess.Popen([*command, "--html", f"{folder}/day.html"], stdout=subprocess.PIPE) as process:
                cluster = json.load(process.stdout)["policies"][0]["cluster"]
                usage = os.wait4(process.pid, 0)[2]
        figures = f"{cluster['started']:>9}{cluster['use']['cpus']:>11.0%}{cluster['wait']['p95']:>10.0f}"
        print(f"{name:<14}{figures}{usage.ru_utime + usage.ru_stime:>8.1f}{usage.ru_maxrss >> 10:>6}", flush=True)


if __name__ == "__main__":
    main()
