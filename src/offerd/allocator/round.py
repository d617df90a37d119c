"""A round offers what is free on one agent. Clients are served in order, until nothing or nobody is left.

`Rounds.run` finds the eligible clients. `_serve_clients` has the order stage *pick* the next one. `_serve_ordinary`
cuts that client's offer and commits it, and `_serve_request` has the matcher do so for a request.
"""

from dataclasses import dataclass
from math import inf

from offerd.allocator.holds import Holds
from offerd.allocator.lending import Lending
from offerd.allocator.requests import Matcher
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Client
from offerd.model.resources.algebra import Resources

# The *cost* of work is in units of one look at an agent that nobody wants. The loop limits the cost of a slice.
PICK_COST = 4
ENTRIES_PER_COST = 8
MAX_ROUND_COST = 1000 * PICK_COST
# Between these counts of clients with a minimum of their own, the minimums are checked only once a pick has failed.
FEW_MINIMUMS = 16  # Fewer are quicker to check beforehand than to put in order.
MANY_MINIMUMS = 1000  # So are more, since each client that the agent does not suit would have to be rated again.


@dataclass(slots=True)
class Round:
    """All that is remembered from one pick to the next. Each int is a mask of clients."""

    agent: Agent
    takers: int  # They may still take an ordinary offer.
    requesters: int  # They have a request that may still fit.
    minimum_checked: int = 0  # Their own minimums have been compared with what is free.
    past_holder: bool = False  # The client that has a hold here has been picked, so the hold binds the rest.

    # These matter only for roles with an unmet guarantee.
    claimants: int = 0  # Everybody who has been in the running. A parent's guarantee is divided among them.
    no_guarantee: int = 0  # Nothing here counts toward their guarantee.
    had_part: int = 0  # They were offered their part of a parent's guarantee, or have a filter against it.
    refused_part: int = 0  # They have a filter against it, so it passes to their siblings.


class Rounds:
    def __init__(self, state: State, stages: Stages, holds: Holds, lending: Lending, matcher: Matcher) -> None:
        self._state, self._clients, self._queue = state, state.clients, state.queue
        self._eligible, self._order, self._cut, self._commit = stages.eligible, stages.order, stages.cut, stages.commit
        self._idle_turns, self._delegation = stages.idle_turns, stages.delegation
        self._holds, self._lending, self._matcher = holds, lending, matcher

    def run(self, agent: Agent) -> int:
        """Run a round on the agent, and return its cost."""
        clients, queue = self._clients, self._queue
        if not agent.active:
            return 1
        if agent.held_for is not None:
            self._holds.update(agent)
        if (agent.merge_until != inf and queue.defer_until_answer(agent)) or not agent.free:
            return 1
        if agent.rationed_until > self._state.time.now and agent.held_for is None and clients.all_idle():
            queue.wake(agent, agent.rationed_until)
            queue.mark_unwanted(agent)
            return 1

        takers = self._eligible.takers(agent)
        requesters = self._state.requests.requesters(agent) if clients.requesting else 0
        cost = self._serve_clients(Round(agent, takers, requesters)) if takers or requesters else 1

        if agent.held_for is not None:
            self._holds.update(agent)
        if agent.free:
            queue.mark_unwanted(agent)
        return cost

    def _serve_clients(self, round: Round) -> int:
        agent, clients = round.agent, self._clients
        cost, unmatched, free = 1, agent.unmatched, agent.free
        with_minimum = clients.own_minimum and (round.takers & clients.own_minimum).bit_count()
        if with_minimum and not FEW_MINIMUMS < with_minimum < MANY_MINIMUMS:
            self._drop_below_minimum(round)
        while True:
            idle = round.takers & clients.idle
            busy = round.takers ^ idle | round.requesters
            next_idle = idle and self._idle_turns.whose_turn(agent, idle)
            if not (busy or next_idle):
                if idle:
                    self._queue.wake(agent, agent.rationed_until)
                return cost
            cost += PICK_COST + agent.entries // ENTRIES_PER_COST
            round.claimants |= busy | next_idle

            client, by_guarantee = self._order.first(busy | next_idle, round.no_guarantee, round.had_part)
            was_passed_over = next_idle and client.mask != next_idle
            if was_passed_over and self._idle_turns.passed_over(agent, next_idle).role.is_in_tree:
                # The idle client counted as demand, which lowered its parent's share, so ask again without it.
                client, by_guarantee = self._order.first(busy, round.no_guarantee, round.had_part)
            if client.mask & round.requesters:
                self._serve_request(round, client, by_guarantee)
            else:
                self._serve_ordinary(round, client, by_guarantee, client.mask == next_idle)

            if not agent.free:
                return cost
            # With thousands of clients or reservations, a round that has made progress leaves the rest to a later one.
            if cost > MAX_ROUND_COST and (agent.unmatched != unmatched or agent.free is not free):
                self._queue.mark_dirty(agent)
                return cost

    def _serve_ordinary(self, round: Round, client: Client, by_guarantee: bool, is_idle: bool) -> None:
        agent, bit = round.agent, client.mask
        if client.agent_filter is not None and not self._eligible.admits(client, agent):
            round.takers ^= bit
            return
        pool = agent.free
        if agent.held_for is not None and (round.past_holder or is_idle):
            pool = self._holds.not_held(agent)
        resources = self._cut.within_quota(client, agent, pool)
        if by_guarantee and self._serve_guarantee(round, client, resources, is_idle):
            return
        if bit & self._clients.borrowers and resources is not agent.free:
            resources += self._lending.loan_for(client, agent, resources)
        if not self._eligible.accepts(client, agent, resources):
            round.takers ^= bit
            self._drop_below_minimum(round)
        elif self._offer(round, client, resources, is_idle):
            round.takers = without(round.takers, bit)

    def _serve_guarantee(self, round: Round, client: Client, resources: Resources, is_idle: bool) -> bool:
        """Offer the client its part of a guarantee that it shares. Return False if it is to get all the resources."""
        agent, bit, vectors = round.agent, client.mask, self._state.vectors
        if not vectors.measure(resources)[1] & vectors.lanes_of(self._state.quotas.entitlement(client.role)):
            round.no_guarantee |= bit  # The client is put in order again, in the second class.
            return True
        if bit & round.had_part or not client.role.is_in_tree:
            return False
        if (part := self._delegation.part(client, round.claimants, resources, agent.free_plain)) is None:
            return False
        if part and not self._eligible.accepts(client, agent, part):
            round.refused_part |= bit
        elif part:
            if round.refused_part:
                claimants = round.claimants ^ round.refused_part
                part = self._delegation.part(client, claimants, resources, agent.free_plain) or resources
            if not self._offer(round, client, part, is_idle):
                return True
        round.had_part |= bit
        return True

    def _serve_request(self, round: Round, client: Client, by_guarantee: bool) -> None:
        agent, requests, held_before = round.agent, self._state.requests, round.agent.held_for
        part_left = None
        if by_guarantee and client.role.is_in_tree and not client.mask & round.had_part:
            part_left = self._delegation.part_left(client.role, round.claimants)
        has_rivals = round.requesters != client.mask or part_left is not None
        if part_left == 0:
            round.had_part |= client.mask
        elif self._matcher.serve(client, agent, round.past_holder, has_rivals):
            round.past_holder |= agent.held_for is not None and agent.held_for is not held_before
            round.requesters &= requests.requesters(agent)
        else:
            round.requesters ^= client.mask
            round.past_holder |= agent.held_for is not None and agent.held_for.client is client
        if round.past_holder and agent.held_for is not None and round.requesters:
            round.requesters &= requests.requesters(agent, self._state.vectors.measure(self._holds.not_held(agent))[0])

    def _offer(self, round: Round, client: Client, resources: Resources, is_idle: bool) -> bool:
        """Commit the offer. Return False if a waiting request got a hold here first, so that it must be cut again."""
        agent = round.agent
        if self._holds.candidates and self._holds.before_offer(agent, client, None):
            round.past_holder = True
            return False
        self._commit.offer(client, agent, resources)
        if is_idle:
            self._idle_turns.offered(client, agent)
        if agent.free:
            round.takers &= self._eligible.takers(agent)
            round.requesters &= round.requesters and self._state.requests.requesters(agent)
        return True

    def _drop_below_minimum(self, round: Round) -> None:
        """Drop all clients whose minimum is not free at once, since each drop makes the sorter rate clients again."""
        if unchecked := without(round.takers & self._clients.own_minimum, round.minimum_checked):
            round.minimum_checked |= unchecked
            round.takers ^= self._eligible.below_own_minimum(round.agent, round.agent.free, unchecked)
