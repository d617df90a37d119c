"""`offerd quota`."""

import argparse
from collections.abc import Sequence

from msgspec.structs import replace

from offerd.cli.formats import amounts
from offerd.cli.operating import operate
from offerd.cli.options import Parser, checked
from offerd.cli.tables import note, print_json, print_table
from offerd.client.operator import Operator
from offerd.client.records import Quota
from offerd.daemons.flag_values import with_megabytes
from offerd.model.errors import InvalidError
from offerd.model.scalars import to_float

_USUAL = {"cpus", "mem", "disk", "gpus"}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("quota", epilog="Quantities are written as 'cpus:4;mem:2G'. A bare size is in MB, and '' clears.")
    parser.add_name("role", nargs="?", help="the role to show or change")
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

    options.changes = changes
    quotas = dict(sorted(operate(options, _update).items()))
    if options.role and not changes:
        quotas = {options.role: quotas.get(options.role, Quota())}
    if options.json:
        print_json(quotas)
    else:
        rows = (
            (role, amounts(it.guarantees, exact=True), amounts(it.limits, exact=True)) for role, it in quotas.items()
        )
        print_table(("ROLE", "GUARANTEE", "LIMIT"), rows)
    return 0


async def _update(operator: Operator, options: argparse.Namespace) -> dict[str, Quota]:
    if options.changes:
        present = (await operator.quotas()).get(options.role, Quota())
        await operator.set_quotas({options.role: replace(present, **options.changes)}, force=options.force)
        await _warn_of_unknown(operator, {name for it in options.changes.values() for name in it} - _USUAL)
    return await operator.quotas()


async def _warn_of_unknown(operator: Operator, names: set[str]) -> None:
    """A limit on `cpu` limits nothing. It is not refused, since agents that have the resource may join."""
    if names:
        known = {name for agent in await operator.agents() for name in agent.total}
        for name in sorted(names - known):
            note(f"offerd quota: No agent has {name!r}. Did you mean one of {', '.join(sorted(known | _USUAL))}?")


def _quantities(text: str) -> dict[str, float]:
    from offerd.model.text_forms import parse_quantities

    try:
        return {name: to_float(amount) for name, amount in parse_quantities(with_megabytes(text)).items()}
    except InvalidError as error:
        if "';'" in str(error):
            raise
        raise InvalidError(f"{error}. Write 'cpus:4;mem:2G', in quotes and with ';' between items") from None
