"""Runs one target under libFuzzer. See scripts/fuzz."""

import argparse
import hashlib
import os
import random
import sys
import time
import traceback
from pathlib import Path

import atheris

from .targets import TARGETS, load

SAMPLES = 50

parser = argparse.ArgumentParser(prog="scripts/fuzz")
parser.add_argument("target", choices=TARGETS)
parser.add_argument("seconds", type=int)
parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="for the corpus and the findings")
options = parser.parse_args()

with atheris.instrument_imports(include=["offerd"], exclude=["offerd.wire.proto"], enable_loader_override=False):
    target = load(options.target)

folder = options.out / options.target
(folder / "corpus").mkdir(parents=True, exist_ok=True)
for seed in range(SAMPLES):
    (folder / "corpus" / f"sample-{seed}").write_bytes(target.sample(random.Random(seed)))
findings, runs, began = set(), 0, time.process_time()


def run(data):
    """Go on after a fault, and keep the first input that reaches each place."""
    global runs
    runs += 1
    try:
        target.run(data)
    except Exception as error:
        place = str(traceback.extract_tb((error.__cause__ or error).__traceback__)[-1][:2])
        if place not in findings:
            findings.add(place)
            file = folder / f"finding-{hashlib.sha256(place.encode()).hexdigest()[:8]}"
            file.write_bytes(data)
            file.with_suffix(".txt").write_text("".join(traceback.format_exception(error)))
            print(f"finding: {file}", flush=True)
    if (cpu := time.process_time() - began) > options.seconds:
        print(f"{options.target}: {runs} runs, {cpu:.0f} s of CPU, {len(findings)} findings", flush=True)
        os._exit(bool(findings))  # libFuzzer never returns.


def mutate(data, max_size, seed):
    """Changes to bytes seldom keep a message whole, so some inputs are drawn afresh."""
    draw = random.Random(seed)
    return target.sample(draw)[:max_size] if draw.random() < 0.3 else atheris.Mutate(data, max_size)


flags = ["-max_len=8192", "-len_control=0", "-timeout=300", f"-artifact_prefix={folder}/"]
atheris.Setup([sys.argv[0], str(folder / "corpus"), *flags], run, custom_mutator=mutate)
atheris.Fuzz()
