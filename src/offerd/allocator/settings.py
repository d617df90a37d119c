"""What the master gives the allocator: the values of its flags, and where to report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from offerd.allocator.plugin import Policy
from offerd.allocator.state.records import Allocation, Framework, Offer
from offerd.allocator.state.subscription import without_zero
from offerd.model.constraints import RegexLimits
from offerd.model.resources.algebra import Quantities


@dataclass(frozen=True, kw_only=True)
class AllocatorSettings:
    """Durations are in seconds, and quantities in thousandths."""

    allocation_interval: float = 1.0
    offer_timeout: float | None = None
    contested_offer_timeout: float = 30.0
    set_aside_timeout: float = 3600.0
    fair_share_half_life: float | None = None
    min_allocatable: Sequence[Quantities] = ({"cpus": 10}, {"mem": 32_000})
    excluded_names: frozenset[str] = frozenset()
    filter_gpu_resources: bool = True
    region: str | None = None  # The master's own.
    role_sorter: str = "drf"  # Or "random".
    framework_sorter: str = "drf"
    policy: Policy | None = None
    regex_limits: RegexLimits = field(default_factory=RegexLimits)
    recovery_timeout: float = 600.0
    recovery_factor: float = 0.8
    prompt: bool = False  # Send each agent's offers before the next is dealt, for frameworks that answer at once.

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_allocatable", without_zero(self.min_allocatable))


class Listener(Protocol):
    def offered(self, framework: Framework, offers: list[Offer]) -> None:
        """Send these as one event: a gang is never split over two calls."""

    def rescinded(self, offer: Offer) -> None:
        """The offer's resources are free again. Do not call the allocator from here."""

    def preempt(self, allocation: Allocation) -> None:
        """Kill what runs on these lent resources, and release the allocation when it has ended."""
