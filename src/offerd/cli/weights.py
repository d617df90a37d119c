"""`offerd weights`."""

import argparse
import asyncio
import json
from collections.abc import Sequence

from offerd.cli.options import Parser, checked
from offerd.cli.tables import print_table
from offerd.client import Operator
from offerd.model.text_forms import parse_weights


def main(arguments: Sequence[str]) -> int:
    parser = Parser("weights", epilog="A role that is not listed has weight 1.")
    parser.add_argument(
        "weights", nargs="*", type=checked(parse_weights), metavar="ROLE=WEIGHT", help="set these first"
    )
    parser.add_master()
    parser.add_json()
    options = parser.parse_intermixed_args(arguments)
    weights = dict(sorted(asyncio.run(_update(options)).items()))
    if options.json:
        print(json.dumps(weights))
    else:
        print_table(("ROLE", "WEIGHT"), [(role, f"{weight:g}") for role, weight in weights.items()])
    return 0


async def _update(options: argparse.Namespace) -> dict[str, float]:
    async with Operator(options.master) as operator:
        if options.weights:
            await operator.set_weights({role: weight for given in options.weights for role, weight in given.items()})
        return await operator.weights()
