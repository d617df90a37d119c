"""What the master's calls change, between rounds.

`agents.py`, `frameworks.py` and `roles.py` add, update and remove their subjects. `acceptance.py` carries out an
ACCEPT, `activity.py` infers from answers who wants offers, and `offer_timeouts.py` rescinds unanswered offers.
"""

from offerd.allocator.changes.activity import Activity
from offerd.allocator.changes.agents import AgentChanges
from offerd.allocator.changes.frameworks import FrameworkChanges
from offerd.allocator.changes.offer_timeouts import OfferTimeouts
from offerd.allocator.changes.roles import RoleChanges
from offerd.allocator.holds import HoldGranter, Holds
from offerd.allocator.lending import Lending
from offerd.allocator.requests import Matcher
from offerd.allocator.stages import Stages
from offerd.allocator.state import State


class Changes:
    def __init__(
        self, state: State, stages: Stages, holds: Holds, granter: HoldGranter, lending: Lending, matcher: Matcher
    ) -> None:
        self.activity = Activity(state, holds)
        self.offer_timeouts = OfferTimeouts(state, stages, granter, self.activity)
        self.roles = RoleChanges(state, stages, matcher, self.activity)
        self.frameworks = FrameworkChanges(state, stages, holds, lending, matcher, self.activity, self.roles)
        self.agents = AgentChanges(state, stages, holds, matcher, self.roles, self.frameworks)
