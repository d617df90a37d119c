"""`offerd roles`."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from offerd.cli.options import Parser
from offerd.cli.tables import format_quantities, print_table
from offerd.client import Operator


def main(arguments: Sequence[str]) -> int:
    parser = Parser("roles", epilog="What a role holds includes offers, and all that the roles below it hold.")
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    roles = sorted(asyncio.run(_fetch(options.master)), key=lambda role: role["name"].split("/"))
    if options.json:
        print(json.dumps(roles, indent=2))
    else:
        print_table(("ROLE", "WEIGHT", "GUARANTEE", "LIMIT", "HOLDS"), [_row(role) for role in roles])
    return 0


async def _fetch(master: str) -> list[dict[str, Any]]:
    async with Operator(master) as operator:
        return list((await operator.get("/master/roles"))["roles"])


def _row(role: dict[str, Any]) -> list[str]:
    held = {name: amount for name, amount in role["resources"].items() if amount and not isinstance(amount, str)}
    quota = role.get("quota", {})
    amounts = (quota.get("guarantee", {}), quota.get("limit", {}), held)
    return [role["name"], f"{role['weight']:g}", *map(format_quantities, amounts)]
