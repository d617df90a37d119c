"""`offerd roles`."""

import argparse
from collections.abc import Callable, Iterator, Sequence

from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import print_json, print_table
from offerd.client.operator.operator import Operator
from offerd.model.errors import NotFoundError
from offerd.model.listings.records import RoleRecord
from offerd.model.roles import lineage
from offerd.model.units import format_time


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        "roles",
        epilog="USE is what the tasks of a role and of the roles below it have. SHARE is the largest fraction that "
        "they hold of any one resource of the cluster, with their offers. HELD BY LIMIT names each limit, of the "
        "role or of one above it, that leaves too little for its next task.",
    )
    parser.add_name("role", nargs="?", help="only this role and those below it")
    parser.add_master()
    parser.add_json()
    operate(parser.parse_args(arguments), _show)


async def _show(operator: Operator, options: argparse.Namespace) -> None:
    roles = (await operator.roles(role=options.role or "")).items
    if options.role and not roles:
        raise NotFoundError(f"There is no role {options.role!r}. A role is known once it is used or configured.")
    if options.json:
        print_json(roles)
    else:
        headings = ["ROLE", "WEIGHT", "GUARANTEE", "LIMIT", "USE", "SHARE"]
        extras = {title: cell for title, cell in _EXTRAS.items() if any(map(cell, roles))}
        branches = _branches([role.name for role in roles])
        rows = ([*_row(next(branches), role), *(cell(role) for cell in extras.values())] for role in roles)
        print_table([*headings, *extras], rows, spare=("WEIGHT",))


def _branches(names: Sequence[str]) -> Iterator[str]:
    """The lines drawn before each role's name. If ACLs hide a role, its children hang from its nearest ancestor."""
    known = set(names)
    parents = {name: next((it for it in lineage(name) if it != name and it in known), None) for name in names}
    last_children = {parent: name for name, parent in parents.items()}
    stems: dict[str, str] = {}
    for name, parent in parents.items():
        if parent is None:
            stems[name] = ""
            yield ""
        else:
            is_last = last_children[parent] == name
            stems[name] = stems[parent] + ("   " if is_last else "│  ")
            yield stems[parent] + ("└─ " if is_last else "├─ ")


def _row(branch: str, role: RoleRecord) -> list[str]:
    quota = (formats.amounts(it, exact=True) for it in (role.guarantee, role.limit))
    weight, share = formats.number(role.weight), formats.percent(role.share)
    return [branch + role.name, weight, *quota, formats.amounts(role.used), share]


def _held_by(role: RoleRecord) -> str:
    return ", ".join(f"{it.role}'s {formats.amounts({it.resource: it.limit}, exact=True)}" for it in role.held_by)


# The columns that are shown only if some role has a value.
_EXTRAS: dict[str, Callable[[RoleRecord], str]] = {
    "MAX RUN TIME": lambda role: format_time(role.max_run_time) if role.max_run_time else "",
    "HELD BY LIMIT": _held_by,
}
