"""A short seeded pass over each target, and every input that has found a fault. scripts/fuzz does the long runs."""

import contextlib
import random

import pytest

from .targets import TARGETS, load

FINDINGS = [
    ("flags", b"MESOS_CLUSTER=\xda"),  # It was taken, and then broke /state.
    ("flags", b"--firewall_rules=" + b"[" * 5000),
    # An agent's ID that is not UTF-8.
    ("libprocess", b"slave(1)@127.0.0.1:5051 mesos.internal.ReregisterSlaveMessage\n\x12\x0a\n\x03one2\x03\n\x01\xd3"),
]


@pytest.mark.parametrize("name", TARGETS)
def test_nearly_valid_inputs(name):
    with contextlib.closing(load(name)) as target:
        for draw in map(random.Random, range(60)):
            data = bytearray(target.sample(draw))
            if draw.random() < 0.3:
                data[draw.randrange(len(data))] = draw.randrange(256)
            target.run(bytes(data))


@pytest.mark.parametrize(("name", "data"), FINDINGS, ids=lambda it: repr(it[:20]))
def test_findings(name, data):
    with contextlib.closing(load(name)) as target:
        target.run(data)
