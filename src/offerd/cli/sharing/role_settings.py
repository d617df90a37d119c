"""`offerd quota` and `offerd weights`."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from offerd.cli.operating import operate
from offerd.cli.options import Parser, checked
from offerd.cli.terminal.formats import amounts, number
from offerd.cli.terminal.tables import note, print_json, print_table, say
from offerd.client.operator.operator import Operator
from offerd.client.records import Quota
from offerd.model.errors import InvalidError
from offerd.model.listings.records import Amounts, as_json
from offerd.model.parsers import with_megabytes
from offerd.model.phrases import FORCE_FLAG
from offerd.model.resources.algebra import to_float
from offerd.model.roles import lineage
from offerd.model.units import format_time, parse_time_limit

MIN_SIMILARITY = 0.65  # Low enough to match 'wbe' with 'web'.
_EPILOG = (
    "Quantities are written as 'cpus:4;mem:2G', and a bare size is in MB. Resources that are not named keep their "
    "amounts. 'mem:none' removes one, and '' all."
)


def quota(arguments: Sequence[str]) -> None:
    parser = Parser("quota", epilog=_EPILOG)
    parser.add_name("role", nargs="?", help="the role to show or change")
    for flag, words in (
        ("--guarantee", "what is held back for the role"),
        ("--limit", "the most that the role may hold"),
    ):
        parser.add_argument(
            flag, type=checked(_quantities), action="append", default=[], metavar="QUANTITIES", help=words
        )
    parser.add_argument(
        "--max-run-time",
        type=checked(_max_run_time),
        metavar="TIME",
        help="kill each new task of the role, and of those below it, after so long: such as 12h, or none",
    )
    parser.add_argument("--remove", action="store_true", help="remove the role's guarantee, limit and maximum run time")
    parser.add_argument(
        "--force",
        action="store_true",
        help="allow a resource that no agent has, a guarantee beyond capacity, or a limit below present use",
    )
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    if options.remove:
        if options.guarantee or options.limit or options.max_run_time:
            parser.error("--remove goes with no other change; for one resource, write --limit mem:none")
        options.guarantee = options.limit = [{}]
    is_change = options.guarantee or options.limit or options.max_run_time
    if is_change and not options.role:
        parser.error("name the role to change")

    quotas, run_times = operate(options, _set_quota if is_change else lambda operator, _: _read_quotas(operator))
    roles = [options.role] if options.role and not is_change else sorted({*quotas, *run_times})
    quotas = {role: quotas.get(role, Quota()) for role in roles}
    if options.json:
        own = {role: {"max_run_time": seconds} for role, seconds in run_times.items()}
        print_json({role: as_json(it, **own.get(role, {})) for role, it in quotas.items()})
        return
    rows = [[role, amounts(it.guarantees, exact=True), amounts(it.limits, exact=True)] for role, it in quotas.items()]
    if any(times := [_run_time_in(role, run_times) for role in roles]):
        rows = [[*row, time] for row, time in zip(rows, times, strict=True)]
    print_table(["ROLE", "GUARANTEE", "LIMIT", *["MAX RUN TIME"] * any(times)], rows)


def _run_time_in(role: str, run_times: Mapping[str, float]) -> str:
    """The maximum run time that holds in the role, and where it comes from if that is a role above."""
    if (
        source := min((it for it in lineage(role) if it in run_times), key=run_times.__getitem__, default=None)
    ) is None:
        return ""
    return format_time(run_times[source]) + f" (from {source})" * (source != role)


async def _read_quotas(operator: Operator) -> tuple[dict[str, Quota], dict[str, float]]:
    return await operator.quotas(), await operator.max_run_times()


async def _set_quota(operator: Operator, options: argparse.Namespace) -> tuple[dict[str, Quota], dict[str, float]]:
    role = options.role
    await point_out_misspelt_roles(operator, [role])
    old_quotas, old_times = await _read_quotas(operator)
    old, run_time = old_quotas.get(role, Quota()), inf if options.remove and role in old_times else options.max_run_time
    guarantees, limits = _joined(options.guarantee, old.guarantees), _joined(options.limit, old.limits)
    try:
        await operator.update_quota(
            role, guarantees=guarantees, limits=limits, max_run_time=run_time, force=options.force
        )
    except InvalidError as error:  # The master has Mesos's words, which name a field of its call.
        raise InvalidError(str(error).replace(FORCE_FLAG, "--force")) from None
    quotas, times = await _read_quotas(operator)
    new = quotas.get(role, Quota())
    if options.guarantee:
        _report_change(options, f"Guarantee of {role}", *(amounts(it.guarantees, exact=True) for it in (old, new)))
    if options.limit:
        _report_change(options, f"Limit of {role}", *(amounts(it.limits, exact=True) for it in (old, new)))
    if run_time:
        _report_change(options, f"Maximum run time of {role}", *(_run_time_in(role, it) for it in (old_times, times)))
    return quotas, times


def _max_run_time(text: str) -> float:
    return inf if text.lower() in ("", "none") else parse_time_limit(text)


def _joined(given: Sequence[dict[str, float | None]], present: Amounts) -> dict[str, float | None]:
    """Merge the values of a repeated flag. An empty value removes every amount that is present."""
    return {name: amount for changes in given for name, amount in (changes or dict.fromkeys(present)).items()}


def _quantities(text: str) -> dict[str, float | None]:
    from offerd.model.resources.text_forms import parse_quantity_changes

    try:
        changes = parse_quantity_changes(with_megabytes(text))
        return {name: None if amount is None else to_float(amount) for name, amount in changes.items()}
    except InvalidError as error:
        if "';'" in str(error):
            raise
        raise InvalidError(f"{error}. Write 'cpus:4;mem:2G', in quotes and with ';' between items") from None


def weights(arguments: Sequence[str]) -> None:
    from offerd.model.resources.text_forms import parse_weights

    parser = Parser("weights", epilog="A role that is not listed has weight 1.")
    parser.add_name(
        "weights", "role", nargs="*", type=checked(parse_weights), metavar="ROLE=WEIGHT", help="weights to set"
    )
    parser.add_master()
    parser.add_json()
    options = parser.parse_intermixed_args(arguments)
    by_role = dict(sorted(operate(options, _set_weights).items()))
    if options.json:
        print_json(by_role)
    else:
        print_table(("ROLE", "WEIGHT"), [(role, number(weight)) for role, weight in by_role.items()])


async def _set_weights(operator: Operator, options: argparse.Namespace) -> dict[str, float]:
    if weights := {role: weight for given in options.weights for role, weight in given.items()}:
        await point_out_misspelt_roles(operator, weights)
        old = await operator.weights()
        await operator.set_weights(weights)
        for role, weight in weights.items():
            _report_change(options, f"Weight of {role}", number(old.get(role, 1)), number(weight))
    return await operator.weights()


def _report_change(options: argparse.Namespace, what: str, old: str, new: str) -> None:
    change = f"{old or 'none'} -> {new or 'none'}" if old != new else f"{old or 'none'}, as before"
    (note if options.json else say)(f"{what}: {change}")


async def point_out_misspelt_roles(operator: Operator, roles: Iterable[str]) -> None:
    """Warn of a new role that resembles a known one. Call this before the change, which makes the role known."""
    from difflib import get_close_matches

    known = {role.name for role in await operator.roles()}
    for role in sorted(set(roles) - known):
        unrelated = [it for it in known if not role.startswith(f"{it}/")]
        if nearest := get_close_matches(role, unrelated, n=1, cutoff=MIN_SIMILARITY):
            note(f"Role {role!r} is new. There is also a role {nearest[0]!r}.")
