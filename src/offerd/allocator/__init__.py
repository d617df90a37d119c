"""Who is offered what. `Allocator` is the way in; `docs/scheduling.md` states the rules.

A *client* is one framework in one role. Each has a bit, and a set of clients is an int, called a mask.
"""

from offerd.allocator.acceptance import Acceptance
from offerd.allocator.facade import Allocator
from offerd.allocator.policy import Policy, Standing, load_policy
from offerd.allocator.records import Agent, Framework, Holding, Offer
from offerd.allocator.settings import Listener, Settings
from offerd.allocator.terms import Terms
from offerd.allocator.tree import Quota
from offerd.allocator.views import RoleView, Totals
from offerd.model.constraints import RegexLimits

__all__ = [
    "Acceptance",
    "Agent",
    "Allocator",
    "Framework",
    "Holding",
    "Listener",
    "Offer",
    "Policy",
    "Quota",
    "RegexLimits",
    "RoleView",
    "Settings",
    "Standing",
    "Terms",
    "Totals",
    "load_policy",
]
