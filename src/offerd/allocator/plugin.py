"""The plug-in point: `--allocator=package.module:Class` names a `Policy`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Protocol, runtime_checkable

from offerd.model.errors import InvalidError

BUILT_IN = "HierarchicalDRF"
BUILT_IN_NAMES = (BUILT_IN, "hierarchical")  # Mesos has both names for its own allocator.


@dataclass(frozen=True, slots=True)
class Standing:
    """A role among its siblings, or a framework among those of its role."""

    role: str
    framework: str | None  # The framework's name, or None for a role.
    weight: float
    share: float  # What the built-in policy orders by: the dominant share, divided by the weight.
    held: Mapping[str, float]  # In tasks and offers, by resource name. A role's includes its descendants'.
    total: Mapping[str, float]  # The cluster's.


@runtime_checkable
class Policy(Protocol):
    """Decides fair order. Filters, quota, requests and totals stay with offerd, so no policy can corrupt them."""

    def key(self, standing: Standing) -> float:
        """The lowest goes first. This is asked again when the standing changes, so depend on nothing else."""


def load_policy(name: str) -> Policy | None:
    """Return the plug-in, or None for the built-in policy."""
    if name in BUILT_IN_NAMES:
        return None
    try:
        policy = resolve_name(name)()
    except Exception as error:  # The plug-in's module may raise anything.
        raise InvalidError(
            f"Cannot load the allocator {name!r}: {error}. Give {BUILT_IN}, or package.module:Class on PYTHONPATH."
        ) from error
    if not isinstance(policy, Policy):
        raise InvalidError(f"The allocator {name!r} is not a Policy: it needs a method key(standing).")
    return policy
