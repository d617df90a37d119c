"""What the allocator knows. Nothing here decides who is served.

Begin at `records.py`, which names the one module that writes each field. `ledger.py` writes every total.
"""

from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.agent_queue import AgentQueue
from offerd.allocator.state.clients import Clients
from offerd.allocator.state.filters import Filters
from offerd.allocator.state.guesses import GuessIndex
from offerd.allocator.state.holds import HoldIndex
from offerd.allocator.state.indexes import AgentIndex, RequestIndex
from offerd.allocator.state.ledger import Ledger
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import ClusterTotals
from offerd.allocator.state.roles import RoleTree
from offerd.allocator.state.run_times import RunTimes
from offerd.allocator.state.shares import Shares
from offerd.allocator.state.structures.jobs import Jobs
from offerd.allocator.state.structures.timetable import CachedClock
from offerd.allocator.state.structures.vectors import Vectors
from offerd.model.services import Clock


class State:
    def __init__(self, settings: AllocatorSettings, clock: Clock) -> None:
        self.settings = settings
        self.time = CachedClock(clock)
        self.jobs = Jobs()
        self.vectors = Vectors()
        self.totals = ClusterTotals()
        self.roles = RoleTree()
        self.clients = Clients()
        self.agents = AgentIndex()
        self.requests = RequestIndex(self.vectors, self.clients)
        self.minimums = RequestIndex(self.vectors, None)  # Frameworks' own minimum offers, as requests for holds.
        self.queue = AgentQueue(settings, self.time, self.vectors)
        self.filters = Filters(settings, self.time, self.clients, self.queue)
        self.run_times = RunTimes(settings, self.time)
        self.shares = Shares(settings, self.vectors, self.totals, self.time)
        self.quotas = Quotas(self.vectors, self.totals, self.roles)
        self.guesses = GuessIndex(self.clients, self.requests, self.run_times)
        self.holds = HoldIndex(settings, self.time, self.vectors, self.clients, self.quotas, self.run_times)
        self.ledger = Ledger(self.vectors, self.totals, self.roles, self.clients, self.quotas, self.shares)
