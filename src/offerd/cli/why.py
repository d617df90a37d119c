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
        for sentence in [_sentence(reason, subject) for reason in subject["reasons"]] or ["Nothing holds it back."]:
            print(f"  {sentence}")
    return 0


def _sentence(reason: dict[str, Any], subject: dict[str, Any]) -> str:
    whose = reason.get("framework_name") if subject["kind"] == "role" else None
    return f"{whose!r}: " * bool(whose) + str(reason["message"])


async def _ask(master: str, name: str) -> dict[str, Any]:
    async with Operator(master) as operator:
        return await operator.why(name)
