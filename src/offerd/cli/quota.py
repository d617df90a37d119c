"""`offerd quota`."""

import argparse
import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from offerd.cli.options import Parser, checked
from offerd.cli.tables import format_quantities, print_table
from offerd.client import Operator, Quota
from offerd.model.roles import validate_role
from offerd.model.scalars import to_float
from offerd.model.text_forms import parse_quantities


def main(arguments: Sequence[str]) -> int:
    parser = Parser("quota", epilog="Quantities are written as 'cpus:4;mem:2048', with mem and disk in MB; '' clears.")
    parser.add_argument(
        "role", nargs="?", type=checked(validate_role), metavar="ROLE", help="the role to show or change"
    )
    parser.add_argument("--guarantee", type=checked(_quantities), metavar="QUANTITIES", help="held back for the role")
    parser.add_argument("--limit", type=checked(_quantities), metavar="QUANTITIES", help="the most that it may hold")
    parser.add_argument("--remove", action="store_true", help="clear both")
    parser.add_argument("--force", action="store_true", help="even beyond the cluster's capacity, or below present use")
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    given = {"guarantees": options.guarantee, "limits": options.limit}
    changes = {name: quantities for name, quantities in given.items() if quantities is not None}
    if options.remove:
        if changes:
            parser.error("--remove goes with neither --guarantee nor --limit")
        changes = {name: {} for name in given}
    if changes and not options.role:
        parser.error("name the role to change")

    quotas = dict(sorted(asyncio.run(_update(options, changes)).items()))
    if options.role and not changes:
        quotas = {options.role: quotas.get(options.role, Quota())}
    if options.json:
        print(json.dumps({role: asdict(quota) for role, quota in quotas.items()}))
    else:
        rows = [
            (role, format_quantities(quota.guarantees), format_quantities(quota.limits))
            for role, quota in quotas.items()
        ]
        print_table(("ROLE", "GUARANTEE", "LIMIT"), rows)
    return 0


async def _update(options: argparse.Namespace, changes: dict[str, Mapping[str, float]]) -> dict[str, Quota]:
    async with Operator(options.master) as operator:
        if changes:
            present = (await operator.quotas()).get(options.role, Quota())
            await operator.set_quotas({options.role: replace(present, **changes)}, force=options.force)
        return await operator.quotas()


def _quantities(text: str) -> dict[str, float]:
    return {name: to_float(amount) for name, amount in parse_quantities(text).items()}
