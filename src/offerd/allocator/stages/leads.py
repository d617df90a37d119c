"""Evening out, over time, what large slots and gangs do to shares.

Fair order compares present shares. Where one answer is large, those cannot be equal: with three machines and two roles,
one always has two. So each role and framework that waits has a *lead*: how far its share has been above that of its
waiting siblings, summed over time. A lead that amounts to a run of its own tasks moves it back in order by the size of
one answer, until the lead is gone. A lag moves it forward.

Siblings are compared if they wait for the same resource most. A lead grows only while the difference is within a few of
the largest answers, or while holds show that it is contested. Other differences do not come from rounding.
Siblings that are far away, and that holds do not link to it, are left out of the comparison.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import copysign, inf
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from offerd.allocator.constants import (
    LEAD_RANGE,
    LEAD_RUNS_REMEMBERED,
    LEAD_SAMPLES_PER_RUN,
    MOST_LEAD_ANSWERS,
    MOST_LEAD_PART,
)
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Client, Node, Role
from offerd.allocator.state.structures.vectors import LANE, Vector
from offerd.wire.steps import Job, Steps

NODES_PER_STEP = 500
CONTESTS_PER_NODE = 50  # Looking through so many takes as long as one node does.
SECONDS_PER_CLIENT = 0.001  # The pause after a count, which keeps counts to a few hundredths of a core.


class _Answer(NamedTuple):
    """The largest answer that a node waits for."""

    share: float
    seconds: float  # How long such tasks run.


_Answers: TypeAlias = dict[Node, _Answer]
_Ranked: TypeAlias = list[tuple[float, float, int]]  # The weighted share, weight and mask of siblings, in order.


class Leads:
    def __init__(self, state: State) -> None:
        self._state, self._clients = state, state.clients
        settings = state.settings
        self._is_used = not (settings.fair_share_half_life or settings.policy)  # Those replace the order by shares.
        self._counted_at = self.next_time = 0.0
        self._biased: set[Node] = set()
        self._nodes = 0  # Seen so far in this step.

    def count(self) -> None:
        """Count the time since the last call, if it is past `next_time`. Call this before shares change."""
        self.next_time, self._nodes = inf, 0
        self._state.jobs.start(self, self._count())

    def forget(self, *nodes: Node) -> None:
        self._biased.difference_update(nodes)

    def _count(self) -> Job:
        state, clients, now = self._state, self._clients, self._state.time.now
        seconds, self._counted_at = now - self._counted_at, now
        usual, waiting = 0.0, 0
        biased: set[Node] = set()
        if self._is_used and (clients.requesting or state.minimums.open.mask):
            waiting = clients.requesting | without(clients.offerable, clients.idle) & clients.wanting
            siblings, largest, usual = yield from self._waiting(waiting)
            contests = yield from self._contests()
            for (_, shift), answers in siblings.items():
                if len(answers) > 1:
                    biased.update(own := [it for it in answers if answers[it] == largest[it] and it not in biased])
                    yield from self._count_among(answers, own, shift, seconds, usual, contests)
        for node in self._biased - biased:
            self._set_bias(node, 0.0)
        self._biased = biased
        clients.reconsider_holds()
        pause = max(state.settings.allocation_interval, waiting.bit_count() * SECONDS_PER_CLIENT)
        self.next_time = now + max(pause, usual / LEAD_SAMPLES_PER_RUN)

    def _waiting(self, mask: int) -> Steps[tuple[dict[tuple[Node, int], _Answers], _Answers, float]]:
        """Return the nodes that wait, by their parent and the lane of what they wait for most.

        Also return the largest answer of each node, and how long their tasks run on average.
        """
        state, clients = self._state, self._clients
        siblings = defaultdict[tuple[Node, int], _Answers](dict)
        largest, run_times = _Answers(), list[float]()
        most_wanted = cache(self._most_wanted)
        for client in list(clients.members(mask)):
            yield from self._pace()
            role, size = client.role, self._largest_answer(client)
            if not (size or client.mask & clients.offerable) or client not in role.own.clients:
                continue
            answer = _Answer(state.shares.dominant(size)[0], role.usual_seconds)
            shift = most_wanted(size or client.next_task)
            run_times += [role.usual_seconds] if role.usual_seconds else []
            nodes: list[Node] = [client, role.own, *role.path]
            for node, parent in pairwise(nodes):
                answers = siblings[parent, shift]
                answers[node] = max(answers.get(node, answer), answer)
                largest[node] = max(largest.get(node, answer), answer)
                if (
                    isinstance(parent, Role)
                    and parent.limited
                    and not state.vectors.fits(size or 1, state.quotas.below_limit(parent, 0))
                ):
                    break  # It is the role's own limit that keeps it waiting, and not its siblings.
        return siblings, largest, sum(run_times) / (len(run_times) or 1)

    def _pace(self, nodes: int = 1) -> Sequence[None]:
        """Count the work for so many nodes. Return a pause if that completes a step."""
        steps, self._nodes = divmod(self._nodes + nodes, NODES_PER_STEP)
        return (None,) if steps else ()

    def _most_wanted(self, size: Vector) -> int:
        """Return the lane of which this takes the largest part, weighted by how full the cluster is of it."""
        total, granted = self._state.totals.total, self._state.roles.root.granted
        lanes = [(shift, amount) for shift in self._state.vectors.values() if (amount := total >> shift & LANE)]
        return max(
            lanes, key=lambda it: (size >> it[0] & LANE) * (granted >> it[0] & LANE) / it[1] ** 2, default=(0, 0)
        )[0]

    def _largest_answer(self, client: Client) -> Vector:
        state = self._state
        requests = state.requests.open.by_client.get(client) or state.minimums.open.by_client.get(client, {})
        stuck = state.holds.waits_for_service
        sizes = {it.need * it.at_once for it in requests if not (it.infeasible or (it.is_gang and stuck(it)))}
        return max(sizes, key=state.shares.dominant, default=0)

    def _count_among(
        self, answers: _Answers, own: list[Node], shift: int, seconds: float, usual: float, contests: list[int]
    ) -> Job:
        """Compare the siblings that wait for one resource. Only the leads of `own` follow from this comparison."""
        dominant, interval = self._state.shares.dominant, self._state.settings.allocation_interval
        # As in H-DRF, a parent is not charged here for what its children have of other resources.
        shares = {}
        for node in answers:
            yield from self._pace()
            shares[node] = dominant(node.granted & LANE << shift if _is_parent(node) else node.granted)[0]
        widest = LEAD_RANGE * max(answer.share / node.weight for node, answer in answers.items())
        # A lead that could not hold one run of a sibling's large answer would forget a part of every such run.
        largest_run = max(answer.share / node.weight * answer.seconds for node, answer in answers.items())
        lightest = min(node.weight for node in answers)
        sums = sum(shares.values()), sum(it.weight for it in shares)
        ranked = sorted([(share / it.weight, it.weight, it.mask) for it, share in shares.items()], key=itemgetter(0, 1))
        yield from self._pace(len(shares))
        levels, contesting = dict[int, float](), sum(contests)
        for node in own:
            is_contested = node.mask & contesting != 0
            yield from self._pace(1 + is_contested * len(contests) // CONTESTS_PER_NODE)
            if (rivals := _linked(node.mask, contests) if is_contested else contesting) not in levels:
                levels[rivals] = yield from self._level(ranked, *sums, widest, rivals)
            answer, level = answers[node], levels[rivals]
            step, difference = answer.share / node.weight, shares[node] / node.weight - level
            if not step:
                self._set_bias(node, 0.0)
                continue
            seconds_per_run = max(answer.seconds, usual, interval)
            # The room of one answer raises a lighter sibling's weighted share by more than one step.
            most_steps = max(int(MOST_LEAD_ANSWERS * node.weight / lightest), int(MOST_LEAD_PART * level / step))
            if abs(difference) <= widest or difference * node.lead < 0 or (node.held and difference < 0):
                most = max(LEAD_RUNS_REMEMBERED * seconds_per_run * step * most_steps, largest_run, abs(node.lead))
                node.lead = max(-most, min(node.lead + difference * seconds, most))
            runs = abs(node.lead) / (step * seconds_per_run)
            # It goes on until the lead is gone, since each change of course may leave a machine idle for a while.
            steps = (runs >= 0.5 or node.bias * node.lead > 0) + int(runs / 2)
            self._set_bias(node, copysign(step * min(steps, most_steps), node.lead))

    def _level(self, ranked: _Ranked, total: float, weight: float, widest: float, rivals: int) -> Steps[float]:
        """Return the weighted share that the `rivals`, and the siblings near them, would have if they divided evenly.

        A sibling that is far away and no rival has other resources: services, say, or agents of its own. If it counted,
        those with holds would seem to lag for ever, or never.
        """
        others, left = deque(ranked), len(ranked)
        while others and left > 2:
            yield from self._pace()
            below, above = total / weight - others[0][0], others[-1][0] - total / weight
            if max(below, above) <= widest:
                break
            its_level, its_weight, mask = others.pop() if above > below else others.popleft()
            if not mask & rivals:
                total, weight, left = total - its_level * its_weight, weight - its_weight, left - 1
        return total / weight

    def _contests(self) -> Steps[list[int]]:
        """Return the sets of clients that holds link to each other, by waiting for their tasks or offers."""
        contests: list[int] = []
        for hold in [it for it in self._state.holds.all if it.agents and it.ready_at < inf]:
            yield from self._pace(len(contests) // CONTESTS_PER_NODE)
            mask = hold.request.client.mask
            for held in list(hold.agents.values()):
                yield from self._pace()
                for grant in held.blockers:
                    mask |= grant.client.mask
            contests = [*(it for it in contests if not it & mask), mask | _linked(mask, contests)]
        return contests

    def _set_bias(self, node: Node, bias: float) -> None:
        if bias != node.bias:
            node.bias = bias
            if (client := self._clients.by_index.get(node.mask.bit_length() - 1)) is not None:
                self._clients.to_rate[client] = None  # Its whole path is rated again.


def _linked(mask: int, contests: list[int]) -> int:
    """Return all who are in a contest with any of these clients. No client is in two contests."""
    return sum([it for it in contests if it & mask])


def _is_parent(node: Node) -> bool:
    return isinstance(node, Role) and bool(node.children)
