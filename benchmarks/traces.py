"""Use and waits when two public traces are replayed in `offerd simulate`. The traces are not part of the project."""

import argparse
import csv
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from offerd.model.units import format_time

DAY = 86400
FIRST_DAY, LAST_DAY = 115, 149  # Nearly all of the pods come in these days.
POD_MACHINES = 7  # The pods want 42 GPUs on average, so on all of the trace's 6,212 none would ever wait.

PODS = """
until = "{days}d"
[[agents]]
count = {machines}
resources = "cpus:128;mem:768G;gpus:8"
[[traces]]
file = "pods.csv"
gpu_agents = true
"""
SWF = """
until = "30d"
[[agents]]
count = 128
resources = "cpus:1;mem:1G"
[[traces]]
file = {file}
role_from = "user"
speed = 1.5
"""


def pods_scenario(trace: Path, folder: Path) -> str:
    """Write the pods that ran, with a role for each class of size, so that each class's waits are reported."""
    with trace.open() as source, (folder / "pods.csv").open("w") as target:
        writer = csv.writer(target)
        writer.writerow(["submit", "duration", "role", "cpus", "mem", "gpus"])
        for pod in (it for it in csv.DictReader(source) if it["scheduled_time"]):
            early = max(FIRST_DAY * DAY - int(pod["creation_time"]), 0)  # An older pod starts with what it has left.
            submit = int(pod["creation_time"]) + early - FIRST_DAY * DAY
            duration = int(pod["deletion_time"]) - int(pod["scheduled_time"]) - early
            role = {"0": "no-gpu", "1": "1-gpu", "8": "8-gpus"}.get(pod["num_gpu"], "2-to-4-gpus")
            if duration >= 0:
                writer.writerow(
                    [submit, duration, role, int(pod["cpu_milli"]) / 1000, pod["memory_mib"], pod["num_gpu"]]
                )
    return PODS.format(days=LAST_DAY - FIRST_DAY, machines=POD_MACHINES)


def replay(command: str, scenario: Path, with_roles: bool) -> None:
    [result] = json.loads(subprocess.check_output([*shlex.split(command), "simulate", scenario, "--json"]))["policies"]
    print(", ".join(f"use of {name}: {use:.1%}" for name, use in result["cluster"]["use"].items() if use))
    for role, figures in {**(result["roles"] if with_roles else {}), "(all)": result["cluster"]}.items():
        waits = ", ".join(f"{name} {format_time(seconds)}" for name, seconds in (figures["wait"] or {}).items())
        print(f"  {role}: {figures['started']:,} of {figures['tasks']:,} tasks started; waits: {waits}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=Path, help="openb_pod_list_default.csv, of Alibaba's cluster-trace-gpu-v2023")
    parser.add_argument("--swf", type=Path, help="NASA-iPSC-1993-3.1-cln.swf.gz, of the Parallel Workloads Archive")
    parser.add_argument("--offerd", default=f"{sys.executable} -m offerd", help="the command, to try another version")
    options = parser.parse_args()
    if not (options.pods or options.swf):
        parser.error("give --pods, --swf or both")
    with tempfile.TemporaryDirectory() as folder:
        scenario = Path(folder, "scenario.toml")
        if options.pods:
            scenario.write_text(pods_scenario(options.pods, Path(folder)))
            replay(options.offerd, scenario, with_roles=True)
        if options.swf:
            scenario.write_text(SWF.format(file=json.dumps(str(options.swf.absolute()))))
            replay(options.offerd, scenario, with_roles=False)


if __name__ == "__main__":
    main()
