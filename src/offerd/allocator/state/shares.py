"""How much of the cluster a framework or a role has: now, or averaged over time."""

from collections.abc import Sequence
from itertools import chain, repeat
from math import inf, isnan

import structlog

from offerd.allocator.constants import STEPS_PER_HALF_LIFE
from offerd.allocator.plugin import Standing
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.records import ClusterTotals, Node
from offerd.allocator.state.structures.timetable import CachedClock
from offerd.allocator.state.structures.vectors import LANE, WIDTH, Vector, Vectors
from offerd.model.resources.algebra import to_float
from offerd.wire.cache import cached, no_size

AGING_SECONDS_PER_CLIENT = 0.001  # Keeps the cost of following decay under a hundredth of a core.

log = structlog.get_logger()


class Shares:
    def __init__(
        self, settings: AllocatorSettings, vectors: Vectors, cluster: ClusterTotals, time: CachedClock
    ) -> None:
        self._settings, self._vectors, self._cluster, self._time = settings, vectors, cluster, time
        self.half_life = settings.fair_share_half_life
        self._ahead = 1 - 0.5 ** (settings.allocation_interval / (self.half_life or inf))
        self.shifts: list[int] = []  # The lanes that count, in the order of `fractions`.
        self._names: list[str] = []
        self._scale: list[tuple[int, float]] = []
        self._checked_for: Vector = 0
        self._aged_at = -inf
        self._policy_failed = False
        self.dominant = cached(self._dominant, size=no_size)  # The same few sizes of task come again and again.

    def rescale(self, clients: int) -> bool:
        """Follow the cluster's size and the passing of time. Return True if every share must be computed again."""
        if self.half_life:
            now = self._time.now
            interval = self._settings.allocation_interval
            unnoticed = min(self.half_life / STEPS_PER_HALF_LIFE, 10 * interval)  # Too short for decay to matter.
            if now >= self._aged_at + max(interval / 10, unnoticed, clients * AGING_SECONDS_PER_CLIENT):
                self._aged_at = now
                return self._take_totals()
        if self._cluster.total == self._checked_for:
            return False
        self._checked_for = self._cluster.total
        totals = self._totals()
        if list(totals) != self._names or not totals:
            return self._take_totals()
        # Growth that keeps the proportions changes no order. Only a plug-in could tell.
        growth = [total * scale for total, (_, scale) in zip(totals.values(), self._scale, strict=True)]
        growth += [1.0] if self._settings.policy else []
        return max(growth) > min(growth) * (1 + 1e-12) and self._take_totals()

    def exact(self, node: Node) -> float:
        """Return the node's dominant share of the cluster as it is now, divided by its weight."""
        return self.of_cluster(node.granted) / node.weight

    def of_cluster(self, vector: Vector) -> float:
        granted, totals = self._vectors.unpack(vector), self._totals()
        return max((granted.get(name, 0) / total for name, total in totals.items()), default=0.0)

    def fractions(self, node: Node) -> list[float]:
        """Return the node's part of the cluster for each resource, with its holds. A half-life averages it."""
        granted, held = node.granted, node.held
        if not self.half_life:
            granted += held
            return [(granted >> shift & LANE) * scale for shift, scale in self._scale]
        # What is granted now is charged an interval ahead, or the least-used client would get all that is free at once.
        usage, ahead = self.age(node), self._ahead
        return [
            (usage[shift // WIDTH] + (granted >> shift & LANE) * ahead + (held >> shift & LANE)) * scale
            for shift, scale in self._scale
        ]

    def _dominant(self, vector: Vector) -> tuple[float, int]:
        """Return the largest fraction of the cluster that the vector has of any resource, and that lane's shift."""
        return max([((vector >> shift & LANE) * scale, shift) for shift, scale in self._scale], default=(0.0, 0))

    def age(self, node: Node) -> Sequence[float]:
        """Bring the node's usage up to date. This must come before each change of what it is granted."""
        now, granted = self._time.now, node.granted
        if now > node.usage_at or len(node.usage) < len(self._vectors):
            kept = 0.5 ** (max(now - node.usage_at, 0.0) / (self.half_life or inf))
            lanes = zip(self._vectors.values(), chain(node.usage, repeat(0.0)), strict=False)
            node.usage = [used * kept + (granted >> shift & LANE) * (1 - kept) for shift, used in lanes]
            node.usage_at = now
        return node.usage

    def key(self, node: Node, role: str, framework: str | None) -> float:
        """Return what orders the node among its siblings, lowest first: its share, unless a plug-in says otherwise."""
        if (policy := self._settings.policy) is None:
            return node.share + node.bias + 4096.0 - 4096.0  # Rounds to about 1e-12, so that equal shares tie.
        granted, total = self._floats(node.granted), self._floats(self._cluster.total)
        standing = Standing(role, framework, node.weight, node.share, granted, total)
        try:
            if isnan(key := float(policy.key(standing))):
                raise ValueError("the key is NaN")
        except Exception:  # A bug in the plug-in must not stop the offers.
            if not self._policy_failed:
                log.exception("the allocator plug-in failed; the dominant share stands in wherever it does", role=role)
            self._policy_failed = True
            return node.share
        return key

    def _totals(self) -> dict[str, int]:
        excluded = self._settings.excluded_names
        return {
            name: total for name, total in self._vectors.unpack(self._cluster.total).items() if name not in excluded
        }

    def _take_totals(self) -> bool:
        totals = self._totals()
        self._names = list(totals)
        self.shifts = [self._vectors[name] for name in totals]
        self._scale = [(self._vectors[name], 1 / total) for name, total in totals.items()]
        self._checked_for = self._cluster.total
        self.dominant = cached(self._dominant, size=no_size)
        return True

    def _floats(self, vector: Vector) -> dict[str, float]:
        return {name: to_float(amount) for name, amount in self._vectors.unpack(vector).items()}
