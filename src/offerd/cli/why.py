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
        return 0
    for subject in answer["subjects"]:
        print(
            f"{subject['kind'].capitalize()} {subject['name']!r}" + (f" ({subject['id']}):" if "id" in subject else ":")
        )
        for reason in reasons_of(subject) or ["Nothing holds it back."]:
            print(f"  {reason}")
    return 0


def reasons_of(subject: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(reason["message"] for reason in subject["reasons"]))


async def _ask(master: str, name: str) -> dict[str, Any]:
    async with Operator(master) as operator:
        return await operator.why(name)
