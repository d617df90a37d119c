"""Each kind of call at its limit and at a tenth of it: the master's CPU time, and its longest turn in CPU time."""

import argparse
import sys

from load.limits.cases import CASES
from load.limits.rig import JSON, PROTOBUF, LimitRig

MAX_TURN_SECONDS = 0.25
ENCODINGS = {"json": JSON, "protobuf": PROTOBUF}


def measure(name: str, encoding: str, scale: float, python: str = sys.executable) -> list[tuple]:
    """For each phase of the case: its name, the CPU time, the longest turn, and the master's megabytes afterwards."""
    run, size = CASES[name]
    with LimitRig(ENCODINGS[encoding], python) as rig:
        run(rig, max(round(size * scale), 1))
    return rig.phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--encoding", choices=ENCODINGS, default="json")
    parser.add_argument("--scale", type=float, default=1.0, help="the part of the limit to take for the limit")
    parser.add_argument("--no-tenth", action="store_true", help="leave out the run at a tenth")
    parser.add_argument("--python", default=sys.executable, help="that of another installation of offerd, to measure")
    options = parser.parse_args()
    print(f"{'case':30}{'size':>9}  {'phase':28}{'CPU s':>7}{'a tenth':>9}{'longest ms':>12}{'MB':>6}")
    worst = 0.0
    for name in options.cases or CASES:
        phases = measure(name, options.encoding, options.scale, options.python)
        tenths = [] if options.no_tenth else measure(name, options.encoding, options.scale / 10, options.python)
        for place, (phase, cpu, longest, megabytes) in enumerate(phases):
            size, tenth = round(CASES[name][1] * options.scale), f"{tenths[place][1]:.2f}" if tenths else ""
            print(
                f"{name:30}{size:9}  {phase:28}{cpu:7.2f}{tenth:>9}{longest * 1000:12.0f}{megabytes:6.0f}", flush=True
            )
            worst = max(worst, longest)
    print(f"The longest turn took {worst * 1000:.0f} ms.")
    sys.exit(worst > MAX_TURN_SECONDS)


if __name__ == "__main__":
    main()
