"""`offerd why`."""

import argparse
from collections.abc import Sequence
from typing import Any

from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.terminal.tables import print_json, say
from offerd.client.operator.lookup import find_framework
from offerd.client.operator.operator import Operator
from offerd.model.errors import NotFoundError


def main(arguments: Sequence[str]) -> None:
    parser = Parser("why")
    parser.add_name(
        "name", "framework,role", metavar="FRAMEWORK|ROLE", help="a role, or a framework's name or ID or its start"
    )
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    answer = operate(options, _ask)
    if options.json:
        print_json(answer)
        return
    for subject in answer["subjects"]:
        its_id = f" ({subject['id']})" if "id" in subject else ""
        say(f"{subject['kind'].capitalize()} {subject['name']!r}{its_id}:")
        for sentence in [_sentence(reason, subject) for reason in subject["reasons"]] or ["Nothing holds it back."]:
            say(f"  {sentence}")


def _sentence(reason: dict[str, Any], subject: dict[str, Any]) -> str:
    whose = reason.get("framework_name") if subject["kind"] == "role" else None
    return f"{whose!r}: " * bool(whose) + str(reason["message"])


async def _ask(operator: Operator, options: argparse.Namespace) -> dict[str, Any]:
    try:
        return await operator.why(options.name)
    except NotFoundError as unknown:
        try:
            framework = await find_framework(operator, options.name)
        except NotFoundError:
            raise unknown from None
    if framework.state == "completed":
        raise NotFoundError(f"Framework {framework.name!r} has completed, so it waits for nothing.")
    return await operator.why(framework.id)
