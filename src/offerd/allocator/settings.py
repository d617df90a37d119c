"""The values of the master's flags that the allocator reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from offerd.allocator.plugin import Policy
from offerd.model.constraints import RegexLimits
from offerd.model.resources.algebra import Quantities


@dataclass(frozen=True, kw_only=True)
class AllocatorSettings:
    """Durations are in seconds, and quantities in thousandths."""

    allocation_interval: float = 1.0
    offer_timeout: float | None = None
    contested_offer_timeout: float = 30.0
    set_aside_timeout: float = 3600.0  # A task that outruns its estimate by this much is taken to be a service.
    fair_share_half_life: float | None = None
    min_allocatable: Sequence[Quantities] = ({"cpus": 10}, {"mem": 32_000})
    excluded_names: frozenset[str] = frozenset()  # Resources that count toward no share.
    filter_gpu_resources: bool = True
    region: str | None = None  # The master's own.
    role_sorter: str = "drf"  # Or "random".
    framework_sorter: str = "drf"
    policy: Policy | None = None
    regex_limits: RegexLimits = field(default_factory=RegexLimits)
    recovery_timeout: float = 600.0
    recovery_factor: float = 0.8
    prompt: bool = False  # Send each round's offers before the next round, for frameworks that answer at once.

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_allocatable", normalize_minimum(self.min_allocatable))


def normalize_minimum(minimum: Sequence[Quantities]) -> Sequence[Quantities]:
    """Treat an entry that asks for nothing as no minimum, since an empty offer would otherwise meet it."""
    return minimum if all(any(wanted.values()) for wanted in minimum) else ()
