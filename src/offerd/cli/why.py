"""`offerd why`."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from offerd.cli.options import Parser
from offerd.client import Operator


def main(arguments: Sequence[str]) -> int:
    parser = Parser("why")
    parser.add_argument("name", metavar="FRAMEWORK|ROLE", help="a framework's name or ID, or a role")
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    answer = asyncio.run(_ask(options.master, options.name))
    if options.json:
        print(json.dumps(answer, indent=2))
    else:
        print(*reasons_in(answer) or [f"Nothing holds {options.name} back."], sep="\n")
    return 0


def reasons_in(answer: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(reason["message"] for reason in answer["reasons"]))


async def _ask(master: str, name: str) -> dict[str, Any]:
    async with Operator(master) as operator:
        return await operator.why(name)
