"""Time each feature through the library, the command line and HTTP, at a usual size and at ten times that.

It needs root and what images.py and the bridge network need, and runs in a network namespace of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

import uvloop

from load.width import real, simulated
from load.width.rig import Cost, Rig

FEATURES = {
    it.__name__: it
    for it in (
        *(simulated.jobs, simulated.schedules, simulated.services, simulated.usage),
        *(real.logins, real.uploads, real.networks, real.images, real.logs),
    )
}
LARGER = 10
MOST_GROWTH = 1.5  # Of the CPU time for each item.
IN_NAMESPACE = "--in-namespace"

Costs = dict[tuple[str, str], Cost]  # By step and interface.


async def measure(feature: str, scale: float, seed: int) -> Costs:
    with tempfile.TemporaryDirectory(prefix="width-") as folder:
        async with Rig(Path(folder), scale, seed) as rig:
            await FEATURES[feature](rig)
    return rig.costs


def cheapest(runs: Sequence[Costs]) -> Costs:
    return {step: min((run[step] for run in runs), key=attrgetter("all_cpu")) for step in runs[0]}


def check(feature: str, scale: float, seed: int, runs: int) -> bool:
    """Whether no step grows faster than its size. Noise only adds time, so each step's cheapest run counts."""
    pairs = [[uvloop.run(measure(feature, size, seed)) for size in (scale, scale * LARGER)] for _ in range(runs)]
    small, large = map(cheapest, zip(*pairs, strict=True))
    show(f"{feature}, {f'the cheapest of {runs} runs' if runs > 1 else 'one run'}", small, large)
    return all(large[it].all_cpu <= small[it].all_cpu * LARGER * MOST_GROWTH for it in large)


def show(title: str, small: Costs, large: Costs) -> None:
    print(f"{title:48}{'size':>7}{'ms':>7}{'CPU':>7}  {'size':>7}{'ms':>7}{'CPU':>7}  {'growth':>6}  of the larger")
    for (what, interface), cost in large.items():
        both = small[what, interface], cost
        cells = (f"{it.size:7}{1000 * it.wall:7.0f}{1000 * it.all_cpu:7.0f}" for it in both)
        growth = cost.all_cpu / both[0].all_cpu
        shares = sorted(cost.cpu.items(), key=lambda it: -it[1])[:3]
        most, megabytes = max(cost.megabytes.items(), key=lambda it: it[1])
        details = ", ".join(f"{name} {1000 * seconds:.0f}" for name, seconds in shares)
        details += f"; {most} +{megabytes:.0f} MB" * (megabytes >= 1)
        print(f"  {what:38}{interface:8}{'  '.join(cells)}  {growth:5.1f}x  {details}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=f"of {', '.join(FEATURES)} (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies both sizes")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3, help="of each feature at each size (default: 3)")
    parser.add_argument(IN_NAMESPACE, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.features) - FEATURES.keys():
        parser.error(f"no feature is called {min(unknown)}; choose from {', '.join(FEATURES)}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if os.geteuid():
        parser.error("this needs root")
    if not options.in_namespace:
        prepare = ["sh", "-c", 'ip link set lo up && mount -t tmpfs run /run && exec "$@"', "-"]
        itself = [sys.executable, __file__, IN_NAMESPACE, *sys.argv[1:]]
        sys.exit(subprocess.run(["unshare", "--net", "--mount", *prepare, *itself], check=False).returncode)
    features = options.features or FEATURES
    if failed := [it for it in features if not check(it, options.scale, options.seed, options.runs)]:
        sys.exit(f"CPU time grows faster than the size in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
