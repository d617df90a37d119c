"""What the commands that configure a role say of their change."""

import argparse
from collections.abc import Iterable
from difflib import get_close_matches

from offerd.cli.terminal.tables import note, say
from offerd.client.operator.operator import Operator

ALIKE = 0.65  # As 'wbe' is to 'web'.


def report_change(options: argparse.Namespace, what: str, old: str, new: str) -> None:
    change = f"{old or 'none'} -> {new or 'none'}" if old != new else f"{old or 'none'}, as before"
    (note if options.json else say)(f"{what}: {change}")


async def point_out_misspelt_roles(operator: Operator, roles: Iterable[str]) -> None:
    """Any name makes a role, so a new one cannot be refused. Call this before the change."""
    known = {role.name for role in await operator.roles()}
    for role in sorted(set(roles) - known):
        unrelated = [it for it in known if not role.startswith(f"{it}/")]
        if nearest := get_close_matches(role, unrelated, n=1, cutoff=ALIKE):
            note(f"Role {role!r} is new. There is also a role {nearest[0]!r}.")
