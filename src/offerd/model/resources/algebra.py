"""The resource algebra: amounts by kind, which add and subtract exactly.

A scalar is a whole number of thousandths, which is Mesos's precision. Only messages and text have floats.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, TypeAlias, cast

import msgspec

from offerd.model.errors import ConflictError, InvalidError
from offerd.model.resources.kinds import Kind
from offerd.model.resources.ranges import EditableRanges, Ranges

Members: TypeAlias = Ranges | frozenset[str]
Amount: TypeAlias = int | Members
Quantities: TypeAlias = Mapping[str, int]  # Thousandths by name, whatever the reservation.

UNIT = 1000
MAX_SCALAR = 1e12  # In thousandths, this is still exact as a float.
LONG = 256  # Resources with more kinds, edges or items than this are costly to copy.
FEW_CHANGES = 8  # For so many changes, a copy for each costs less than checking each beforehand.
MAX_SHOWN = 32  # The kinds, ranges or items that an error quotes.

_NO_MEMBERS: dict[Kind, Any] = {}
_scalars_of, _members_of = attrgetter("scalars"), attrgetter("members")


class ShortfallError(ConflictError):
    """More was subtracted than there is."""


class Resources(msgspec.Struct, eq=False, gc=False):
    """An immutable amount of each kind. Results may share the dictionaries, in which no entry is zero or empty.

    `scalars` are in thousandths. `members` holds `Ranges` and frozensets, and adding them is their union, so a sum
    over several agents can be shown but not subtracted from: keep `quantities` for that.
    A shared volume may be held several times over, and its amount is then a multiple of its `unit`.
    """

    scalars: dict[Kind, int]
    members: dict[Kind, Any] = {}
    _quantities: Quantities | None = None
    encoded: tuple[int, list[bytes]] | None = None  # Cached by `encoding`, with its format.
    measured: tuple[object, tuple[int, int]] | None = None  # The allocator caches its resource vectors here.

    @classmethod
    def of(cls, entries: Iterable[tuple[Kind, Amount]]) -> "Resources":
        """Amounts of one kind are added up, and empty ones dropped."""
        scalars: dict[Kind, int] = {}
        members: dict[Kind, Any] = {}
        repeats: dict[Kind, list[Any]] = {}
        for kind, amount in entries:
            if not amount:
                continue
            if isinstance(amount, int):
                scalars[kind] = scalars.get(kind, 0) + amount
            elif kind in members:
                repeats.setdefault(kind, [members[kind]]).append(amount)
            else:
                members[kind] = amount
        for kind, parts in repeats.items():
            members[kind] = _union(parts)
        return cls(scalars, members or _NO_MEMBERS)

    @classmethod
    def sum(cls, parts: Iterable["Resources"]) -> "Resources":
        if len(parts := list(parts)) <= 1:
            return parts[0] if parts else NOTHING
        scalars: dict[Kind, int] = {}
        members: defaultdict[Kind, list[Any]] = defaultdict(list)
        for amounts, alike in groupby(map(_scalars_of, parts)):  # Neighbouring tasks are often of one size.
            times = len(list(alike))
            for kind, amount in amounts.items():
                scalars[kind] = scalars.get(kind, 0) + amount * times
        for of_part in filter(None, map(_members_of, parts)):
            for kind, held in of_part.items():
                members[kind].append(held)
        return cls(scalars, {kind: _union(held) for kind, held in members.items()} if members else _NO_MEMBERS)

    @classmethod
    def disjoint_sum(cls, parts: Sequence["Resources"]) -> "Resources":
        """Sum parts that are to be subtracted together. Raise `ShortfallError` if two share a port or an item."""
        total = cls.sum(parts)
        if total.members and _count_members(parts) != _count_members([total]):
            raise ShortfallError(f"Something of {total} is held twice")
        return total

    def items(self) -> list[tuple[Kind, Amount]]:
        return [*self.scalars.items(), *self.members.items()]

    def kinds(self) -> list[Kind]:
        return [*self.scalars, *self.members]

    @property
    def quantities(self) -> Quantities:
        """The scalars by name. A shared volume counts once, however often it is held."""
        if self._quantities is None:
            totals: dict[str, int] = {}
            for kind, amount in self.scalars.items():
                totals[kind.name] = totals.get(kind.name, 0) + (kind.unit if kind.shared else amount)
            self._quantities = totals
        return self._quantities

    def filter(self, keep: Callable[[Kind], object]) -> "Resources":
        if all(map(keep, self.scalars)) and all(map(keep, self.members)):
            return self
        return Resources.of(entry for entry in self.items() if keep(entry[0]))

    def map_kinds(self, change: Callable[[Kind], Kind]) -> "Resources":
        return Resources.of((change(kind), amount) for kind, amount in self.items())

    def part(self, kinds: Collection[Kind]) -> "Resources":
        """Return the amounts of these kinds. The cost follows the number of kinds that are asked for."""
        scalars, members = self.scalars, self.members
        return Resources(
            {it: scalars[it] for it in kinds if it in scalars}, {it: members[it] for it in kinds if it in members}
        )

    def __add__(self, other: "Resources") -> "Resources":
        if not (self.scalars or self.members):
            return other
        if not (self.members or other.scalars):
            return Resources(self.scalars, other.members)
        total = Resources(self.scalars.copy(), self.members.copy() if other.members else self.members)
        total._add(other)
        return total

    def __sub__(self, other: "Resources") -> "Resources":
        """Raises `ShortfallError` unless `other in self`."""
        if other is self:
            return NOTHING
        rest = Resources(self.scalars.copy(), self.members.copy() if other.members else self.members)
        if not rest._subtract(other):
            raise self._shortfall(other)
        return rest

    def __and__(self, other: "Resources") -> "Resources":
        """Return what both hold. `a - (a & b)` is what is left of `a` without `b`."""
        scalars = [(kind, min(amount, other.scalars.get(kind, 0))) for kind, amount in self.scalars.items()]
        members = [(kind, held & other.members[kind]) for kind, held in self.members.items() if kind in other.members]
        return Resources.of([*scalars, *members])

    def __contains__(self, other: "Resources") -> bool:
        scalars, members = self.scalars, self.members
        for kind, amount in other.scalars.items():
            if scalars.get(kind, 0) < amount:
                return False
        for kind in other.members:  # noqa: SIM110  A generator costs more than the whole check.
            if kind not in members or not other.members[kind] <= members[kind]:
                return False
        return True

    def __bool__(self) -> bool:
        return bool(self.scalars or self.members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resources) and self.scalars == other.scalars and self.members == other.members

    def __ne__(self, other: object) -> bool:
        """`Struct` defines its own `__ne__`, which would compare by identity."""
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        """Errors quote this text, so long lists are cut short."""
        entries = [*islice(self.scalars.items(), MAX_SHOWN), *islice(self.members.items(), MAX_SHOWN)]
        shown = [f"{kind}:{_brief(amount)}" for kind, amount in sorted(entries, key=lambda entry: entry[0].order)]
        if more := len(self.scalars) + len(self.members) - len(entries):
            shown.append(f"and {more} more")
        return "; ".join(shown) or "{}"

    def _add(self, other: "Resources") -> None:
        """Add in place. Like `_subtract`, this is only for dictionaries that nothing else has seen."""
        scalars, members = self.scalars, self.members
        for kind, amount in other.scalars.items():
            scalars[kind] = scalars.get(kind, 0) + amount
        for kind in other.members:
            members[kind] = members[kind] | other.members[kind] if kind in members else other.members[kind]

    def _subtract(self, other: "Resources") -> bool:
        """Subtract in place. If something is short, stop half-way and return False."""
        scalars, members = self.scalars, self.members
        for kind, amount in other.scalars.items():
            left = scalars.get(kind, 0) - amount
            if left > 0:
                scalars[kind] = left
            elif left == 0:
                del scalars[kind]
            else:
                return False
        for kind, taken in other.members.items():
            if kind not in members or not taken <= members[kind]:
                return False
            members[kind] -= taken  # In place only if a `Draft` has made it editable.
            if not members[kind]:
                del members[kind]
        return True

    def _shortfall(self, wanted: "Resources") -> ShortfallError:
        return ShortfallError(f"{self} does not contain {wanted}")


NOTHING = Resources({})


class Draft:
    """Resources that may be changed many times in a row. After the first few changes, they are changed in place."""

    __slots__ = ("_copies", "_editable", "_now")

    def __init__(self, resources: Resources) -> None:
        self._now, self._copies = resources, 0  # The copies that were made since `_now` was last given out.
        self._editable: tuple[Kind, ...] = ()  # The kinds whose members are mutable until `_freeze`.

    def resources(self) -> Resources:
        if self._editable:
            self._freeze()
        self._copies = 0
        return self._now

    def part(self, kinds: Collection[Kind]) -> Resources:
        self._freeze()
        return self._now.part(kinds)

    def require(self, wanted: Resources) -> None:
        if wanted not in self._now:
            raise self._now._shortfall(wanted)

    def change(self, taken: Resources, added: Resources | None = None) -> None:
        """Raises `ShortfallError`, and changes nothing, unless what is taken is there."""
        now = self._now
        if self._copies == FEW_CHANGES:
            self.require(taken)
            for kind in taken.members:
                if kind not in self._editable and is_long(held := now.members[kind]):
                    self._editable += (kind,)
                    now.members[kind] = (
                        EditableRanges(cast(Any, list(held.edges))) if isinstance(held, Ranges) else set(held)
                    )
            now._subtract(taken)
        else:
            now = Resources(now.scalars.copy(), now.members.copy())
            if not now._subtract(taken):
                raise self._now._shortfall(taken)
            self._now = now
            self._copies += 1
        if added is not None:
            now._add(added)

    def __contains__(self, other: Resources) -> bool:
        return other in self._now

    def __repr__(self) -> str:
        return repr(self._now)

    def _freeze(self) -> None:
        members = self._now.members
        for kind in self._editable:
            if held := members.get(kind):
                members[kind] = Ranges(tuple(held.edges)) if isinstance(held, Ranges) else frozenset(held)
        self._editable = ()


def is_long(members: Members) -> bool:
    """Whether copying these ranges or items costs more than the rest of a change to them."""
    return len(members.edges if isinstance(members, Ranges) else members) > LONG


def _union(parts: Sequence[Any]) -> Members:
    """Join one or more `Ranges`, or one or more frozensets."""
    first: Members = parts[0]
    if len(parts) == 1:
        return first
    return Ranges.union([part.edges for part in parts]) if isinstance(first, Ranges) else first.union(*parts)


def _count_members(parts: Iterable[Resources]) -> int:
    return sum([size_of(it) for part in parts for it in part.members.values()])


def size_of(members: Members) -> int:
    return members.size if isinstance(members, Ranges) else len(members)


def _brief(amount: Amount) -> str:
    if isinstance(amount, Ranges) and len(amount.edges) > 2 * MAX_SHOWN:
        return f"{Ranges(amount.edges[: 2 * MAX_SHOWN])} and more"
    if isinstance(amount, frozenset | set) and len(amount) > MAX_SHOWN:
        return f"{format_amount(frozenset(islice(amount, MAX_SHOWN)))} and more"
    return format_amount(amount)


def to_thousandths(value: float) -> int:
    if not 0 <= value <= MAX_SCALAR:  # NaN fails too.
        raise InvalidError(f"Invalid scalar value {value}: it must be a number from 0 to {MAX_SCALAR:g}")
    return int(value * UNIT + 0.5)


def to_float(thousandths: int) -> float:
    return thousandths / UNIT


def format_scalar(thousandths: int) -> str:
    whole, part = divmod(thousandths, UNIT)
    return f"{whole}.{part:03}".rstrip("0").rstrip(".")


def format_amount(amount: Amount) -> str:
    if isinstance(amount, int):
        return format_scalar(amount)
    return repr(amount) if isinstance(amount, Ranges) else "{" + ", ".join(sorted(amount)) + "}"
