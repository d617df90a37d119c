"""`python -m offerd.simulator`: fault runs for many seeds, or the trace of one."""

import argparse
import os
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from types import FrameType

from offerd.model.errors import InvariantError
from offerd.simulator.faults.jobs.run import JobsRun
from offerd.simulator.faults.run import FAULT_SECONDS, FrameworksRun, Run, SeedResult, run_seed

KINDS: dict[str, type[Run]] = {"frameworks": FrameworksRun, "jobs": JobsRun}
MIN_CPU_SECONDS = 20  # A usual run takes a tenth of a second.
SHOWN_FRAMES = 10
SEEDS_PER_BATCH = 25
SHOWN_FAILURES = 20
SHOWN_TRACE_LINES = 60


def main() -> int:
    options = _parser().parse_args()
    if options.trace is not None:
        result = _run_with_cpu_limit(options.trace, options.kind, options.storm, traced=True)
        print(*result.trace, f"Seed {result.seed}: {result.failure or 'passed'}", sep="\n")
        return bool(result.failure)
    return _run_many(range(options.first, options.first + options.seeds), options.kind, options.storm, options.jobs)


def _run_many(seeds: range, kind: str, fault_seconds: float, jobs: int) -> int:
    began, steps, failed = time.monotonic(), 0, []
    run = partial(_run_with_cpu_limit, kind=kind, fault_seconds=fault_seconds)
    with ProcessPoolExecutor(jobs, get_context("fork")) as pool:  # A fresh worker cannot import a package's `__main__`.
        for result in pool.map(run, seeds, chunksize=SEEDS_PER_BATCH):
            steps += result.steps
            if result.failure:
                failed.append(result.seed)
                if len(failed) <= SHOWN_FAILURES:
                    print(f"Seed {result.seed}: {result.failure}", flush=True)
    if failed:
        print(f"\nThe end of seed {failed[0]}:", *run(failed[0], traced=True).trace[-SHOWN_TRACE_LINES:], sep="\n")
        print(
            f"\nFor all of it: python -m offerd.simulator --kind {kind} --storm {fault_seconds:g} --trace {failed[0]}"
        )
    print(f"{len(seeds) - len(failed)} of {len(seeds)} seeds passed: {steps} steps in {time.monotonic() - began:.0f} s")
    return bool(failed)


def _run_with_cpu_limit(seed: int, kind: str, fault_seconds: float, traced: bool = False) -> SeedResult:
    """Run one seed under a CPU limit, so that a handler that never returns fails it and does not hang the rest."""

    def give_up(number: int, frame: FrameType | None) -> None:
        raise InvariantError(f"a handler does not return:\n{''.join(traceback.format_stack(frame, SHOWN_FRAMES))}")

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, MIN_CPU_SECONDS + fault_seconds / 10)
    try:
        return run_seed(seed, kind=KINDS[kind], fault_seconds=fault_seconds, traced=traced)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m offerd.simulator", description="Run the real master, allocator and agent through seeded faults."
    )
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--kind", choices=KINDS, default="frameworks", help="the schedulers (default: %(default)s)")
    parser.add_argument("--seeds", type=_positive, default=200, help="how many runs (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first (default: %(default)s)")
    parser.add_argument("--jobs", type=_positive, default=cores, help="how many processes (default: one for each core)")
    parser.add_argument(
        "--storm", type=_positive, default=FAULT_SECONDS, help="virtual seconds of faults (default: %(default)g)"
    )
    parser.add_argument("--trace", type=int, metavar="SEED", help="print all that happens in this one run")
    return parser


if __name__ == "__main__":
    sys.exit(main())
