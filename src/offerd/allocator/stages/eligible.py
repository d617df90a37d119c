"""Stage 1: which clients may be offered an agent."""

from math import inf

from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.filters import filtered
from offerd.allocator.state.records import Agent, Client
from offerd.allocator.state.structures.vectors import CPUS_AND_MEM, CPUS_LANE, MEM_LANE, is_plain
from offerd.allocator.state.subscription import meets
from offerd.model.resources.algebra import Resources

FEW_CLIENTS = 4  # This many are quicker to try one by one than to rule out together.


class EligibleStage:
    def __init__(self, state: State) -> None:
        self._minimum, self._vectors, self._clients = state.settings.min_allocatable, state.vectors, state.clients
        self._quotas, self._roles, self._root = state.quotas, state.roles.by_name, state.roles.root

    def takers(self, agent: Agent) -> int:
        """Return every client that could take an ordinary offer of the agent now, and perhaps a few that could not.

        This judges all clients at once, with masks. `admits` and `accepts` then judge the one that is picked.
        """
        clients, quotas = self._clients, self._quotas
        mask = without(clients.offerable, agent.unmatched)
        if agent.gpu or agent.remote or quotas.recovering:
            mask = self.allowed(agent, mask)
        if not mask:
            return 0
        common, privileged = agent.free, 0
        if not agent.all_plain or self._root.unmet_below or agent.holds:
            common, privileged = self._common_part(agent)
        if not meets(common, self._minimum):
            mask &= privileged | clients.own_minimum if common else privileged
        if at_limit := mask & quotas.at_limit.mask:
            exempt = privileged | clients.own_minimum | clients.borrowers | quotas.below_guarantee.mask
            at_limit = without(at_limit, exempt)
            # No task fits in what such a role may still have. Mesos offers it that on every agent; a few will do.
            mask ^= at_limit & clients.has_many_offers
            if (at_limit := at_limit & mask).bit_count() > FEW_CLIENTS:
                mask ^= self._left_with_too_little(at_limit, common)
        if agent.filters:
            mask ^= filtered(agent, common, without(mask, privileged))
        return mask

    def capable(self, agent: Agent, mask: int) -> int:
        """Keep the clients with the capabilities that an agent with GPUs, or in another region, calls for."""
        if agent.gpu:
            mask &= self._clients.gpu_capable
        if agent.remote:
            mask &= self._clients.region_aware
        return mask

    def allowed(self, agent: Agent, mask: int) -> int:
        """Keep the clients that are capable, and that need not wait for agents to return after a failover."""
        mask = self.capable(agent, mask)
        return without(mask, self._quotas.with_quota.mask) if self._quotas.recovering else mask

    def admits(self, client: Client, agent: Agent) -> bool:
        """Whether the client's offer constraints pass the agent. A mismatch is remembered for `takers`."""
        if client.agent_filter is None or client.agent_filter.admits(agent.facts):
            return True
        agent.unmatched |= client.mask
        client.unmatched.add(agent)
        return False

    def may_use(self, client: Client, agent: Agent) -> bool:
        """Whether the client could be offered the agent, whatever is free on it."""
        if (agent.gpu or agent.remote or self._quotas.recovering) and not self.allowed(agent, client.mask):
            return False
        return agent.active and (client.agent_filter is None or self.admits(client, agent))

    def accepts(self, client: Client, agent: Agent, resources: Resources) -> bool:
        """Whether this offer meets the client's minimum and passes its filters."""
        return meets(resources, client.minimum) and not (agent.filters and filtered(agent, resources, client.mask))

    def below_own_minimum(self, agent: Agent, pool: Resources, among: int) -> int:
        """Return the clients whose minimum is more than the whole pool."""
        pool = pool + agent.shared if agent.shared else pool
        return sum([it.mask for it in self._clients.members(among) if not meets(pool, it.minimum)])

    def forget_agent_mismatches(self, agent: Agent) -> None:
        for client in self._clients.members(agent.unmatched):
            client.unmatched.remove(agent)
        agent.unmatched = 0

    def forget_client_mismatches(self, client: Client) -> None:
        for agent in client.unmatched:
            agent.unmatched ^= client.mask
        client.unmatched.clear()

    def _common_part(self, agent: Agent) -> tuple[Resources, int]:
        """Return the most that just any client could be offered, and the clients that could be offered more."""
        borrowers = self._clients.borrowers
        common, privileged = agent.free, borrowers if agent.holds else 0
        if not agent.all_plain:
            common = common.filter(is_plain)
            for kind in (*agent.free.kinds(), *agent.shared.scalars):
                if kind.revocable:
                    privileged |= borrowers
                elif kind.reserved:
                    privileged |= self._roles[kind.role].mask
        if self._root.unmet_below and not self._vectors.fits(agent.free_plain, surplus := self._quotas.surplus()):
            self._quotas.note_capped(self._root, agent.free_plain, surplus)
            common = self._vectors.clip(common, surplus)
            privileged |= self._quotas.below_guarantee.mask | borrowers
        return common, privileged

    def _left_with_too_little(self, at_limit: int, common: Resources) -> int:
        """Return the clients whose limits leave less than the minimum."""
        no_cpus, no_mem = (at_limit & self._quotas.out_of[lane].mask for lane in (CPUS_LANE, MEM_LANE))
        mask = 0
        for clients, lanes in ((no_cpus, CPUS_LANE), (no_mem, MEM_LANE), (no_cpus & no_mem, CPUS_AND_MEM)):
            if clients and not meets(self._vectors.clip(common, self._vectors.unbounded & ~lanes), self._minimum):
                mask |= clients
        return mask


class IdleTurns:
    """Rations offers to idle frameworks, which would otherwise decline the same resources at full speed.

    Each agent makes one offer an interval to idle clients, and goes round them by index. Only the idle client whose
    turn it is takes part in fair order.
    """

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
        """Return the client that had the turn but came later in fair order. If another launches, the turn moves."""
        agent.next_turn = turn.bit_length()
        return self._state.clients.by_index[agent.next_turn - 1]

    def launched(self, agent: Agent) -> None:
        agent.turn = agent.next_turn

    def task_ended(self, client: Client, agent: Agent) -> None:
        # The client may be idle only from declining slivers. If it lost each gap that it left, it would lose its share.
        agent.turn, agent.rationed_until = client.index, -inf
