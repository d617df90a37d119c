"""The values of a workload that are fixed or drawn at random, such as `{ exponential = 30 }`."""

from collections.abc import Callable
from itertools import accumulate
from math import inf
from random import Random
from typing import TypeAlias

from offerd.model.parsers import number
from offerd.simulator.whatif.scenario.section import Section
from offerd.simulator.whatif.scenario.values import LONGEST

Draw: TypeAlias = Callable[[], float]
Parse: TypeAlias = Callable[[str], float]

_PARAMETERS = {
    "exponential": (),
    "uniform": (),
    "normal": ("deviation",),
    "lognormal": ("sigma",),
    "choice": ("weights",),
}


def is_fixed(section: Section, key: str) -> bool:
    return not isinstance(section.table.get(key), list | dict)


def read_draw(section: Section, key: str, parse: Parse, seed: str, default: float = 0.0) -> Draw:
    """Each key has its own random source, so that a change to one leaves the draws of the others as they were."""
    if is_fixed(section, key):
        fixed = section.get(key, parse, default)
        return lambda: fixed
    random = Random(f"{seed}/{key}")
    if isinstance(section.table[key], list):
        return _choice(section, key, parse, random, [])
    table = section.section(key)
    table.allow(*_PARAMETERS, *(name for names in _PARAMETERS.values() for name in names), "min", "max")
    if len(kinds := [kind for kind in _PARAMETERS if kind in table]) != 1:
        raise table.error("", f"name exactly one of {', '.join(_PARAMETERS)}, as in {{ exponential = 30 }}")
    draw = _distribution(table.allow(kinds[0], *_PARAMETERS[kinds[0]], "min", "max"), kinds[0], parse, random)
    lowest, highest = table.get("min", parse, 0.0), table.get("max", parse, inf if "choice" in table else LONGEST)
    if lowest > highest:
        raise table.error("", "'min' is above 'max'")
    return lambda: min(max(draw(), lowest), highest)


def _distribution(table: Section, kind: str, parse: Parse, random: Random) -> Draw:
    if kind == "choice":
        return _choice(table, kind, parse, random, table.each("weights", number(0, 1e12)))
    if inf in (values := table.each(kind, parse)):
        raise table.error(kind, "'forever' can be one of a choice, but not a part of this distribution")
    if kind == "uniform":
        if len(values) != 2 or values[0] > values[1]:
            raise table.error(kind, "expected the lowest and the highest value, as in [1, 8]")
        low, high = values
        if isinstance(low, int):
            return lambda: random.randint(low, int(high))
        return lambda: random.uniform(low, high)
    middle = table.parse(kind, table.table[kind], parse)
    if kind == "exponential":
        return lambda: middle * random.expovariate(1)
    if kind == "lognormal":
        sigma = table.get("sigma", number(0, 10), 1.0)
        return lambda: middle * random.lognormvariate(0, sigma)
    table.need("deviation", "2")
    deviation = table.get("deviation", parse, 0.0)
    return lambda: random.gauss(middle, deviation)


def _choice(section: Section, key: str, parse: Parse, random: Random, weights: list[float]) -> Draw:
    if not (values := section.each(key, parse)):
        raise section.error(key, "the list is empty; give the values to choose from")
    if weights and (len(weights) != len(values) or not sum(weights)):
        raise section.error("weights", f"expected {len(values)} numbers, one for each choice, and not all zero")
    sums = list(accumulate(weights)) or None
    return lambda: random.choices(values, cum_weights=sums)[0]
