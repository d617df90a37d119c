"""Changes to a quota's guarantee or limit. A change names some resources, and the others keep their amounts."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

from offerd.model.resources.kinds import USUAL_SCALARS

T = TypeVar("T")


def changed(present: Mapping[str, T], changes: Mapping[str, T | None]) -> dict[str, T]:
    """Apply the changes, in which None removes a name."""
    return {name: amount for name, amount in {**present, **changes}.items() if amount is not None}


def find_misspelling(names: Iterable[str], of_agents: Iterable[str]) -> str | None:
    """Return a sentence about the first name that no agent has. A limit on `cpu` would limit nothing."""
    known = sorted({*of_agents, *USUAL_SCALARS})
    for name in sorted(set(names).difference(known)):
        nearest = get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The names are {', '.join(known)}."
        return f"No agent has {name!r}. {hint}"
    return None
