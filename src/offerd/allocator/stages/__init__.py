"""The four stages through which `round.py` takes each offer.

1. `eligible.py`: which clients may be offered this agent. For requests, see `feasibility.py` and `packing.py`.
2. `order.py`: which of them goes first. Fair shares are compared in `drf.py`, and evened out in `leads.py`.
3. `cut.py`: what that client gets of the free resources. See also `delegation.py` and `loans.py`.
4. `commit.py`: recording the offer and sending it. Only this stage changes a total.
"""

from collections.abc import Callable

from offerd.allocator.stages.commit import CommitStage, Listener
from offerd.allocator.stages.cut import CutStage
from offerd.allocator.stages.delegation import Delegation
from offerd.allocator.stages.drf import DRFSorter
from offerd.allocator.stages.eligible import EligibleStage, IdleTurns
from offerd.allocator.stages.feasibility import Feasibility
from offerd.allocator.stages.leads import Leads
from offerd.allocator.stages.loans import Loans
from offerd.allocator.stages.order import OrderStage
from offerd.allocator.stages.packing import Packing
from offerd.allocator.state import State


class Stages:
    def __init__(self, state: State, listener: Listener, draw: Callable[[], float]) -> None:
        self.eligible = EligibleStage(state)
        self.idle_turns = IdleTurns(state)
        self.sorter = DRFSorter(state, draw)
        self.order = OrderStage(state, self.sorter)
        self.cut = CutStage(state)
        self.loans = Loans(state, self.cut)
        self.leads = Leads(state)
        self.packing = Packing(state)
        self.delegation = Delegation(state.vectors)
        self.feasibility = Feasibility(state, self.eligible, self.cut)
        self.commit = CommitStage(state, self.sorter, listener)
