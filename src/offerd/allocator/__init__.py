"""The allocator decides who is offered what. `docs/internals/allocator.md` explains the code.

The master calls `Allocator`, in `facade.py`. To see how an offer is made, begin at `round.py`: a round takes one agent
through the four `stages/`, which are eligible, order, cut and commit. The numbers are in `constants.py`.

A *client* is one framework in one role. Each client has one bit, and a set of clients is an int, called a *mask*.
"""

from offerd.allocator.changes.acceptance import Acceptance
from offerd.allocator.changes.agents import Reported
from offerd.allocator.changes.roles import check_quotas
from offerd.allocator.constants import MAX_FILTER_SECONDS
from offerd.allocator.facade import Allocator
from offerd.allocator.plugin import Policy, Standing, load_policy
from offerd.allocator.reports.views import RoleView
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.stages.commit import Listener
from offerd.allocator.state.records import Agent, Allocation, Client, Framework, Offer, Request, by_role
from offerd.allocator.state.roles import Quota
from offerd.allocator.state.subscription import Subscription, read_quantities
from offerd.model.constraints import RegexLimits

__all__ = [
    "MAX_FILTER_SECONDS",
    "Acceptance",
    "Agent",
    "Allocation",
    "Allocator",
    "AllocatorSettings",
    "Client",
    "Framework",
    "Listener",
    "Offer",
    "Policy",
    "Quota",
    "RegexLimits",
    "Reported",
    "Request",
    "RoleView",
    "Standing",
    "Subscription",
    "by_role",
    "check_quotas",
    "load_policy",
    "read_quantities",
]
