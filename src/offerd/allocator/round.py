"""Dealing out what is free on one agent: clients have their turns in order, until nothing or nobody is left."""

from math import inf

from offerd.allocator.holds.manager import Planner
from offerd.allocator.requests.matcher import Matcher
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.stages.commit import Desk
from offerd.allocator.stages.cut import Cutter
from offerd.allocator.stages.order import Precedence
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.clients import Demand, without
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Agent, Client
from offerd.allocator.state.request_index import Board
from offerd.allocator.state.vectors import Lanes
from offerd.model.resources.algebra import Resources

TURN_STEPS = 4  # What one client's turn costs, where a look at an agent that nobody wants costs 1.
ENTRIES_PER_STEP = 8
MAX_ROUND_STEPS = 1000 * TURN_STEPS
FEW_MINIMUMS = 16  # So many are quicker to check beforehand than to put in order.
MANY_MINIMUMS = 1000  # So are so many, since all whom an agent does not suit would have to be rated again.


class Dealer:
    def __init__(
        self,
        settings: AllocatorSettings,
        lanes: Lanes,
        demand: Demand,
        quotas: Quotas,
        agenda: Agenda,
        desk: Desk,
        precedence: Precedence,
        cutter: Cutter,
        board: Board,
        planner: Planner,
        matcher: Matcher,
    ) -> None:
        self._interval, self._lanes, self._demand, self._quotas = settings.allocation_interval, lanes, demand, quotas
        self._agenda, self._desk, self._precedence, self._cutter = agenda, desk, precedence, cutter
        self._board, self._planner, self._matcher = board, planner, matcher
        self._delegation = cutter.delegation

        # The round at hand.
        self._takers = 0  # Clients that may still take an ordinary offer.
        self._askers = 0
        self._guarded = False  # The client that the agent is set aside for has had its turn.
        self._claimants = 0  # Everybody who was there at the start.
        self._no_claim = 0  # Nothing here counts toward their guarantees.
        self._had_cut = 0  # They were given, or refused, their cut of a parent's guarantee.
        self._refused_cut = 0
        self._measured = 0  # Their own minimums have been held against what is free.

    def visit(self, agent: Agent) -> int:
        """Returns the steps that it took."""
        if not agent.active:
            return 1
        if agent.plan is not None:
            self._planner.update(agent.plan, agent)
        if agent.hold_until != inf:
            if self._agenda.is_held(agent):
                self._agenda.wake(agent, agent.hold_until)
                return 1
            agent.hold_until = inf
        if not agent.free:
            return 1
        if agent.rationed_until > self._agenda.now and agent.plan is None and self._demand.is_only_idle():
            self._agenda.wake(agent, agent.rationed_until)
            self._agenda.park(agent)
            return 1
        self._takers = self._cutter.takers(agent)
        self._measured = 0
        choosy = self._demand.own_minimum and (self._takers & self._demand.own_minimum).bit_count()
        if choosy and not FEW_MINIMUMS < choosy < MANY_MINIMUMS:
            self._drop_those_wanting_more(agent)
        self._askers = self._board.askers(agent) if self._demand.asking else 0
        steps = self._go_round(agent) if self._takers or self._askers else 1
        if agent.plan is not None:
            self._planner.update(agent.plan, agent)
        if agent.free:
            self._agenda.park(agent)
        return steps

    def _go_round(self, agent: Agent) -> int:
        steps, unmatched, free = 1, agent.unmatched, agent.free
        self._guarded, self._claimants, self._no_claim, self._had_cut, self._refused_cut = False, 0, 0, 0, 0
        while True:
            idle = self._takers & self._demand.idle
            busy = self._takers ^ idle | self._askers
            turn = _next_in_turn(idle, agent.turn) if idle and agent.rationed_until <= self._agenda.now else 0
            if not (busy or turn):
                if idle:
                    self._agenda.wake(agent, agent.rationed_until)
                return steps
            steps += TURN_STEPS + agent.entries // ENTRIES_PER_STEP
            self._claimants |= busy | turn
            client, by_right = self._precedence.first(busy | turn, self._no_claim, self._had_cut)
            if turn and client.mask != turn:
                agent.next_turn = turn.bit_length()
                if self._demand.clients[agent.next_turn - 1].role.is_in_tree:  # It must not lower its parent's share.
                    client, by_right = self._precedence.first(busy, self._no_claim, self._had_cut)
            if client.mask & self._askers:
                self._serve_requests(client, agent, by_right)
            else:
                self._take_turn(client, agent, by_right, client.mask == turn)
            if not agent.free:
                return steps
            # With thousands of clients or reservations, the round starts again later, from what it has left.
            if steps > MAX_ROUND_STEPS and (agent.unmatched != unmatched or agent.free is not free):
                self._agenda.due[agent] = None
                return steps

    def _serve_requests(self, client: Client, agent: Agent, by_right: bool) -> None:
        before, left = agent.plan, None
        if by_right and client.role.is_in_tree and not client.mask & self._had_cut:
            left = self._delegation.left(client.role, self._claimants)
        if left == 0:
            self._had_cut |= client.mask
        elif self._matcher.serve(client, agent, self._guarded, self._askers != client.mask or left is not None):
            self._guarded = self._guarded or (agent.plan is not None and agent.plan is not before)
            self._askers &= self._board.askers(agent)
        else:
            self._askers ^= client.mask
            self._guarded = self._guarded or (agent.plan is not None and agent.plan.request.client is client)
        if self._guarded and agent.plan is not None and self._askers:
            self._askers &= self._board.askers(agent, self._lanes.measure(self._planner.visible(agent))[0])

    def _take_turn(self, client: Client, agent: Agent, by_right: bool, idle: bool) -> None:
        cutter, bit = self._cutter, client.mask
        if client.agent_filter is not None and not cutter.admits(client, agent):
            self._takers ^= bit
            return
        pool = self._planner.visible(agent) if agent.plan is not None and (self._guarded or idle) else agent.free
        resources = cutter.cut(client, agent, pool)
        if by_right and self._claim(client, agent, resources, idle):
            return
        if bit & self._demand.borrowers and resources is not agent.free:
            resources += cutter.loan(client, agent, resources)
        if not cutter.accepts(client, agent, resources):
            self._takers ^= bit
            self._drop_those_wanting_more(agent)
        elif self._offer(client, agent, resources, idle):
            self._takers = without(self._takers, bit)

    def _drop_those_wanting_more(self, agent: Agent) -> None:
        """All at once, since each turn that is lost changes the order."""
        if choosy := without(self._takers & self._demand.own_minimum, self._measured):
            self._measured |= choosy
            self._takers ^= self._cutter.wanting_more(agent, agent.free, choosy)

    def _claim(self, client: Client, agent: Agent, resources: Resources, idle: bool) -> bool:
        """The turn of a client with an unmet guarantee. False if it is to be offered all that it may have."""
        lanes, bit = self._lanes, client.mask
        if not lanes.measure(resources)[1] & lanes.support(self._quotas.entitlement(client.role)):
            self._no_claim |= bit
            return True
        if bit & self._had_cut or not client.role.is_in_tree:
            return False
        if (cut := self._delegation.cut(client, self._claimants, resources, agent.free_firm)) is None:
            return False
        if cut and not self._cutter.accepts(client, agent, cut):
            self._refused_cut |= bit
        elif cut:
            if self._refused_cut:  # What they refused passes on.
                claimants = self._claimants ^ self._refused_cut
                cut = self._delegation.cut(client, claimants, resources, agent.free_firm) or resources
            if not self._offer(client, agent, cut, idle):
                return True
        self._had_cut |= bit
        return True

    def _offer(self, client: Client, agent: Agent, resources: Resources, idle: bool) -> bool:
        """False if it turns out that something must be set aside first."""
        if self._planner.unplanned and self._planner.guard(agent, client, None):
            self._guarded = True
            return False
        self._desk.make(client, agent, resources)
        if idle:
            agent.rationed_until = self._agenda.now + self._interval
            agent.turn = agent.next_turn = client.index + 1
        if agent.free:
            self._takers &= self._cutter.takers(agent)
            self._askers &= self._askers and self._board.askers(agent)
        return True


def _next_in_turn(mask: int, index: int) -> int:
    """The lowest bit at or after the index, going round."""
    mask = mask >> index << index or mask
    return mask & -mask
