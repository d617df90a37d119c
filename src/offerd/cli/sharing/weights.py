"""`offerd weights`."""

import argparse
from collections.abc import Sequence

from offerd.cli.operating import operate
from offerd.cli.options import Parser, checked
from offerd.cli.sharing.roles import point_out_misspelt_roles, report_change
from offerd.cli.terminal.formats import number
from offerd.cli.terminal.tables import print_json, print_table
from offerd.client.operator.operator import Operator
from offerd.model.resources.text_forms import parse_weights


def main(arguments: Sequence[str]) -> None:
    parser = Parser("weights", epilog="A role that is not listed has weight 1.")
    parser.add_name(
        "weights", "role", nargs="*", type=checked(parse_weights), metavar="ROLE=WEIGHT", help="weights to set"
    )
    parser.add_master()
    parser.add_json()
    options = parser.parse_intermixed_args(arguments)
    weights = dict(sorted(operate(options, _update).items()))
    if options.json:
        print_json(weights)
    else:
        print_table(("ROLE", "WEIGHT"), [(role, number(weight)) for role, weight in weights.items()])


async def _update(operator: Operator, options: argparse.Namespace) -> dict[str, float]:
    if weights := {role: weight for given in options.weights for role, weight in given.items()}:
        await point_out_misspelt_roles(operator, weights)
        old = await operator.weights()
        await operator.set_weights(weights)
        for role, weight in weights.items():
            report_change(options, f"Weight of {role}", number(old.get(role, 1)), number(weight))
    return await operator.weights()
