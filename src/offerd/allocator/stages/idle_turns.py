"""Rationing offers to idle frameworks, which would otherwise decline the same resources at full speed.

Each agent makes one offer an interval to idle clients, and goes round them by index. Only the idle client whose turn
it is takes part in fair order.
"""

from math import inf

from offerd.allocator.state import State
from offerd.allocator.state.records import Agent, Client


class IdleTurns:
    def __init__(self, state: State) -> None:
        self._state = state

    def whose_turn(self, agent: Agent, idle: int) -> int:
        """Return the bit of one of the idle clients, or 0 if the agent has made its offer for this interval."""
        if agent.rationed_until > self._state.time.now:
            return 0
        mask = idle >> agent.turn << agent.turn or idle
        return mask & -mask

    def agent_added(self, agent: Agent) -> None:
        # Agents start at different clients, so that each idle client is offered something every interval.
        agent.turn = agent.next_turn = len(self._state.agents.by_id) % max(len(self._state.clients.by_index), 1)

    def offered(self, client: Client, agent: Agent) -> None:
        agent.rationed_until = self._state.time.now + self._state.settings.allocation_interval
        agent.turn = agent.next_turn = client.index + 1

    def passed_over(self, agent: Agent, turn: int) -> Client:
        """Return the client that has the turn. It came later in fair order, and loses the turn if another launches."""
        agent.next_turn = turn.bit_length()
        return self._state.clients.by_index[agent.next_turn - 1]

    def launched(self, agent: Agent) -> None:
        agent.turn = agent.next_turn

    def task_ended(self, client: Client, agent: Agent) -> None:
        # The client may be idle only from declining slivers. If it lost each gap that it left, it would lose its share.
        agent.turn, agent.rationed_until = client.index, -inf
