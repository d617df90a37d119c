"""A round offers what is free on one agent. Clients are served in order, until nothing or nobody is left.

`Rounds.run` finds the eligible clients. `_serve_clients` has the order stage *pick* the next one. `_serve_ordinary`
cuts that client's offer and commits it, and `_serve_request` has the matcher do so for a request.

A hold that is complete is served before anybody is picked. Before each offer, those whom it overtakes may get a hold.
A round that has cost too much for one slice is *paused*, and the loop resumes it in the next.
"""

from math import inf

from offerd.allocator.holds import HoldGranter, Holds
from offerd.allocator.requests import Matcher
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Client, Hold, Round
from offerd.model.resources.algebra import Resources

# The *cost* of work is in units of one look at an agent that nobody wants. The loop limits the cost of a slice.
PICK_COST = 4
ENTRIES_PER_COST = 8
# Between these counts of clients with a minimum of their own, the minimums are checked only once a pick has failed.
FEW_MINIMUMS = 16  # Fewer are quicker to check beforehand than to put in order.
MANY_MINIMUMS = 1000  # So are more, since each client that the agent does not suit would have to be rated again.


class Rounds:
    def __init__(self, state: State, stages: Stages, holds: Holds, granter: HoldGranter, matcher: Matcher) -> None:
        self._state, self._clients, self._queue = state, state.clients, state.queue
        self._eligible, self._order, self._cut, self._commit = stages.eligible, stages.order, stages.cut, stages.commit
        self._idle_turns, self._delegation, self._sorter = stages.idle_turns, stages.delegation, stages.sorter
        self._holds, self._granter, self._matcher, self._loans = holds, granter, matcher, stages.loans
        self.paused: Round | None = None  # It goes on before any other begins.

    def run(self, agent: Agent) -> int:
        """Run a round on the agent, and return its cost."""
        clients, queue = self._clients, self._queue
        if not agent.active:
            return 1
        if agent.holds:
            self._holds.update(agent)
        if (agent.merge_until != inf and queue.defer_until_answer(agent)) or not agent.free:
            return 1
        if agent.rationed_until > self._state.time.now and not agent.holds and clients.all_idle():
            queue.wake(agent, agent.rationed_until)
            queue.mark_unwanted(agent)
            return 1

        if agent.holds:
            self._serve_holds(agent)
        takers = self._eligible.takers(agent) if clients.offerable and agent.free else 0
        requesters = self._state.requests.requesters(agent) if clients.requesting else 0
        if requesters and agent.holds:
            requesters = self._holds.not_kept_out(agent, requesters)
        cost = 1
        if takers or (requesters and not self._matcher.will_search(requesters)):
            self._begin(round := Round(agent, takers, requesters))
            self._serve_clients(round)
            cost = round.cost
        if agent.free:
            queue.mark_unwanted(agent)
        return cost

    def resume(self, round: Round) -> int:
        """Go on with the paused round, and return the cost. Whatever has let another client in has its own round."""
        agent, clients, self.paused = round.agent, self._clients, None
        if not agent.active:
            return 1
        if agent.changes != round.changes:
            self._queue.mark_dirty(agent)
            return 1
        round.cost, present = 1, clients.offerable | clients.requesting
        round.waiting &= present
        round.capped &= present
        round.passed_over &= present
        round.claimants &= present
        self._changed(round)
        self._serve_clients(round)
        return round.cost

    def _serve_holds(self, agent: Agent) -> None:
        """Answer the holds that lack nothing. Their place in fair order was settled when they were made."""
        for hold in agent.holds[:]:
            if hold in agent.holds and not hold.lack:
                if hold.request.is_minimum:
                    self._serve_minimum(hold, agent)
                else:
                    self._matcher.serve_hold(hold, agent)

    def _serve_minimum(self, hold: Hold, agent: Agent) -> None:
        client = hold.request.client
        resources = self._cut.within_quota(
            client, agent, self._cut.unheld(client, hold.request, agent), request=hold.request
        )
        if client.mask & self._clients.offerable and self._eligible.accepts(client, agent, resources):
            self._holds.drop(hold)
            self._commit.offer(client, agent, resources)
            self._holds.update(agent)
        else:
            self._holds.give_up(hold)

    def _begin(self, round: Round) -> None:
        clients = self._clients
        if clients.requesting or clients.own_minimum:
            self._granter.begin(round, round.agent.free_size)
        with_minimum = clients.own_minimum and (round.takers & clients.own_minimum).bit_count()
        if with_minimum and not FEW_MINIMUMS < with_minimum < MANY_MINIMUMS:
            self._drop_below_minimum(round)

    def _serve_clients(self, round: Round) -> None:
        agent, clients, free = round.agent, self._clients, round.agent.free
        while True:
            idle = round.takers & clients.idle
            busy = round.takers ^ idle | round.requesters
            next_idle = idle and self._idle_turns.whose_turn(agent, idle)
            if not (busy or next_idle):
                if idle:
                    self._queue.wake(agent, agent.rationed_until)
                return
            round.cost += PICK_COST * (1 + len(agent.holds)) + agent.entries // ENTRIES_PER_COST
            round.contenders = busy | next_idle
            round.claimants |= round.contenders | round.waiting
            if self._sorter.is_large and not self._order.is_ready(round.contenders, round.demand, round.no_guarantee):
                break

            client, by_guarantee = self._order.first_in(round, round.contenders)
            was_passed_over = next_idle and client.mask != next_idle
            if was_passed_over and self._idle_turns.passed_over(agent, next_idle).role.is_in_tree:
                # The idle client counted as demand, which lowered its parent's share, so ask again without it.
                round.contenders = busy
                client, by_guarantee = self._order.first_in(round, busy)
            if round.requesters & client.role.own.mask:
                self._serve_role(round, client, by_guarantee, busy | next_idle, next_idle)
            else:
                self._serve_ordinary(round, client, by_guarantee, client.mask == next_idle)

            if not agent.free:
                return
            # With thousands of clients or reservations, a round that has made an offer leaves the rest to a later one.
            if round.is_postponed or (round.is_long and agent.free is not free):
                self._queue.mark_dirty(agent)
                return
            if round.is_long:
                break
        self.paused, round.changes = round, agent.changes

    def _serve_role(self, round: Round, first: Client, by_guarantee: bool, among: int, next_idle: int) -> None:
        """Serve the client that was picked, unless another of its role has a request of higher priority."""
        if (pick := self._order.by_priority(first, round.requesters, round.passed, among & round.takers)) is None:
            round.requesters = without(round.requesters, first.role.own.mask)
            return
        client, priority = pick
        by_guarantee = by_guarantee and not client.mask & round.no_guarantee
        passed = round.passed.get(priority, 0) if client.role.own in self._state.requests.priorities else 0
        if client.mask & without(round.requesters, passed):
            self._serve_request(round, client, priority, by_guarantee)
        else:
            self._serve_ordinary(round, client, by_guarantee, client.mask == next_idle)

    def _serve_ordinary(self, round: Round, client: Client, by_guarantee: bool, is_idle: bool) -> None:
        agent, bit = round.agent, client.mask
        if client.agent_filter is not None and not self._eligible.admits(client, agent):
            round.takers ^= bit
            return
        pool = self._cut.unheld(client, None, agent) if agent.holds else agent.free
        resources = self._cut.within_quota(client, agent, pool)
        if by_guarantee and self._serve_guarantee(round, client, resources, is_idle):
            return
        if bit & self._clients.borrowers and resources is not agent.free:
            resources += self._loans.for_offer(client, agent, resources)
        if not self._eligible.accepts(client, agent, resources):
            round.takers ^= bit
            if pool is not agent.free and self._eligible.accepts(client, agent, agent.free):
                self._holds.kept_out(agent)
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

    def _serve_request(self, round: Round, client: Client, priority: int, by_guarantee: bool) -> None:
        part_left = None
        if by_guarantee and client.role.is_in_tree and not client.mask & round.had_part:
            part_left = self._delegation.part_left(client.role, round.claimants)
        has_rivals = round.requesters != client.mask or part_left is not None or round.waiting & ~client.mask != 0
        if part_left == 0:
            round.had_part |= client.mask
        elif self._matcher.serve(round, client, priority, has_rivals):
            self._changed(round)
        elif client.role.own in self._state.requests.priorities:
            round.passed[priority] = round.passed.get(priority, 0) | client.mask
        else:
            round.requesters ^= client.mask | self._cut.without_quota(client.role, round.agent, round.requesters)

    def _offer(self, round: Round, client: Client, resources: Resources, is_idle: bool) -> bool:
        """Commit the offer. Return False if a hold came first, so that it must be picked and cut again."""
        agent = round.agent
        is_overtaking = (round.waiting or round.capped or self._state.holds.all) and self._granter.before_offer(
            round, client, None
        )
        if not is_overtaking:
            self._commit.offer(client, agent, resources)
            if is_idle:
                self._idle_turns.offered(client, agent)
            if agent.holds:
                self._holds.update(agent)
        if agent.free:
            self._changed(round)
        return not is_overtaking

    def _changed(self, round: Round) -> None:
        """Follow an offer or a new hold, which leave less for the others."""
        agent = round.agent
        if agent.holds:
            self._serve_holds(agent)
        round.takers &= round.takers and self._eligible.takers(agent)
        round.requesters &= round.requesters and self._state.requests.requesters(agent)
        if round.requesters and agent.holds:
            round.requesters = self._holds.not_kept_out(agent, round.requesters)

    def _drop_below_minimum(self, round: Round) -> None:
        """Drop all clients whose minimum is not free at once, since each drop makes the sorter rate clients again."""
        if unchecked := without(round.takers & self._clients.own_minimum, round.minimum_checked):
            round.minimum_checked |= unchecked
            round.takers ^= self._eligible.below_own_minimum(round.agent, round.agent.free, unchecked)
