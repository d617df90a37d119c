"""Who is offered what. `Allocator` is the way in; `docs/reference/scheduling.md` states the rules.

A *client* is one framework in one role. Each has a bit, and a set of clients is an int, called a mask.
"""

from offerd.allocator.changes.acceptance import Acceptance
from offerd.allocator.changes.quotas import check_quotas
from offerd.allocator.facade import Allocator
from offerd.allocator.plugin import Policy, Standing, load_policy
from offerd.allocator.reports.views import RoleView, Totals
from offerd.allocator.requests.reading import Request
from offerd.allocator.settings import AllocatorSettings, Listener
from offerd.allocator.state.filters import MAX_FILTER_SECONDS
from offerd.allocator.state.records import Agent, Allocation, Framework, Offer, by_role
from offerd.allocator.state.roles import Quota
from offerd.allocator.state.subscription import Subscription, read_quantities
from offerd.model.constraints import RegexLimits
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS

__all__ = [
    "MAX_COUNT",
    "MAX_FILTER_SECONDS",
    "MAX_REQUESTS",
    "Acceptance",
    "Agent",
    "Allocation",
    "Allocator",
    "AllocatorSettings",
    "Framework",
    "Listener",
    "Offer",
    "Policy",
    "Quota",
    "RegexLimits",
    "Request",
    "RoleView",
    "Standing",
    "Subscription",
    "Totals",
    "by_role",
    "check_quotas",
    "load_policy",
    "read_quantities",
]
