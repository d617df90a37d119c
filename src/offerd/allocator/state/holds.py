"""The holds that exist, what they add to shares and quota, and whom each keeps out.

Nothing moves in the ledger for a hold: what is held stays free, and is left out of the offers of those whom it *binds*.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import count
from math import inf

from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.clients import Clients
from offerd.allocator.state.indexes import RequestSet
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Agent, Allocation, Client, HeldAgent, Hold, Lack, Request, Role
from offerd.allocator.state.run_times import RunTimes
from offerd.allocator.state.structures.tally import add_count
from offerd.allocator.state.structures.timetable import CachedClock
from offerd.allocator.state.structures.vectors import Vector, Vectors


class HoldIndex:
    def __init__(
        self,
        settings: AllocatorSettings,
        time: CachedClock,
        vectors: Vectors,
        clients: Clients,
        quotas: Quotas,
        run_times: RunTimes,
    ) -> None:
        self._settings, self._time, self._vectors, self._clients = settings, time, vectors, clients
        self._quotas, self._run_times = quotas, run_times
        self._serials = count()
        self.all: OrderedDict[Hold, None] = OrderedDict()
        self.requests = RequestSet()  # Those with a hold.
        self.by_size: dict[tuple[Vector, Vector], dict[Hold, None]] = {}  # By one slot and all slots, oldest first.
        self.without_agents: dict[Role, dict[Hold, None]] = {}  # By their `scope`.
        # How consumption will change when all holds with agents are answered: their slots, less their blockers.
        self.claims: dict[Role, Vector] = {}
        self.less_room: dict[Role, None] = {}  # Roles with a limit, in which a task runs on that a hold waited for.

    # Changes

    def add(self, request: Request) -> Hold:
        need = self._vectors.pack_known(request.slot.quantities)
        hold = Hold(
            request, next(self._serials), self._time.now, need, need * request.at_once, account_of(request.client.role)
        )
        self.all[hold] = self.by_size.setdefault((need, hold.size), {})[hold] = None
        self._link(hold)
        for role in request.client.role.path:
            role.promised += hold.size
        self.count(hold)
        return hold

    def remove(self, hold: Hold) -> None:
        """The hold must have let go of its agents."""
        del self.all[hold], self.by_size[sizes := (hold.need, hold.size)][hold]
        if not self.by_size[sizes]:
            del self.by_size[sizes]
        self.clear_scope(hold)
        self._unlink(hold)
        for role in hold.request.client.role.path:
            role.promised -= hold.size
        self.count(hold)

    def pass_on(self, hold: Hold, request: Request) -> None:
        """Give the hold to an equivalent request of the same client."""
        self._unlink(hold)
        hold.request = request
        self._link(hold)

    def set_scope(self, hold: Hold, scope: Role) -> None:
        hold.scope, hold.lack = scope, Lack.NOTHING
        self.without_agents.setdefault(scope, {})[hold] = None

    def clear_scope(self, hold: Hold) -> None:
        if (scope := hold.scope) is not None:
            hold.scope = None
            del self.without_agents[scope][hold]
            if not self.without_agents[scope]:
                del self.without_agents[scope]

    def set_slots(self, hold: Hold, agent: Agent, slots: int) -> None:
        """Zero lets the agent go."""
        agent.changes += 1
        if not slots:
            held = hold.agents.pop(agent)
            if held.claimed or held.returning:
                self._count_claim(hold, held, -1)
                self._set_returning(held, {})
            hold.lacking -= held.lacking
            agent.holds.remove(hold)
        elif agent in hold.agents:
            hold.agents[agent].slots = slots
        else:
            hold.agents[agent] = HeldAgent(slots, self._time.now)
            agent.holds.append(hold)
            self._close_briefly(hold, agent)
        if (distinct := hold.request.distinct) is not None:
            if slots:
                hold.by_value[agent.facts.values[distinct]] = agent
            else:
                del hold.by_value[agent.facts.values[distinct]]

    def note_blockers(self, hold: Hold, agent: Agent) -> None:
        """The tasks that a hold waits for will give back their quota. Only an agent's first hold may count on that."""
        if not self._quotas.with_quota.roles:  # A change of quota ends all holds.
            return
        held = hold.agents[agent]
        reserved = 0 if agent.all_plain else hold.request.client.role.top.reserved
        claimed = self._vectors.beyond(hold.need * held.slots, reserved)
        returning = returning_of(held) if agent.holds[0] is hold else {}
        if claimed != held.claimed or returning != held.returning:
            self._count_claim(hold, held, -1)
            held.claimed = claimed
            self._set_returning(held, returning)
            self._count_claim(hold, held, 1)

    def task_ended(self, allocation: Allocation) -> None:
        for hold in (agent := allocation.agent).holds:
            held = hold.agents[agent]
            if (role := held.returning.pop(allocation, None)) is not None:
                self._add_claim(hold, role, allocation.plain)
            if allocation.started <= held.since:
                self._close_briefly(hold, agent)

    def set_backfilled(self, hold: Hold, is_backfilled: bool) -> None:
        """One hold of each role counts toward no share while others' work fills it. More could claim every agent."""
        group = hold.request.client.role.own
        if group.backfilled is (None if is_backfilled else hold):
            group.backfilled = hold if is_backfilled else None
            self.count(hold)

    def count(self, hold: Hold) -> None:
        """Add the hold to shares. What tasks must still free counts twice, since their owners have yet to lose it."""
        client = hold.request.client
        group, exists = client.role.own, hold in self.all
        if not exists and group.backfilled is hold:
            group.backfilled = None
        counted = hold.size + hold.lacking if exists and group.backfilled is not hold and hold.ready_at < inf else 0
        if change := counted - hold.counted:
            hold.counted, self._clients.to_rate[client] = counted, None
            for node in (client, group, *client.role.path):
                node.held += change

    def _close_briefly(self, hold: Hold, agent: Agent) -> None:
        """The tasks of a gang end at about the same time, so more of the hold's slots may be about to come free."""
        if hold.request.is_gang:
            hold.agents[agent].closed_until = self._time.now + self._settings.allocation_interval

    def _set_returning(self, held: HeldAgent, returning: dict[Allocation, Role]) -> None:
        for allocation, account in held.returning.items():
            if account.quota_path and allocation not in returning:
                self.less_room.update({it: None for it in account.quota_path if it.limited})
        held.returning = returning

    def _count_claim(self, hold: Hold, held: HeldAgent, sign: int) -> None:
        self._add_claim(hold, hold.account, held.claimed * sign)
        for allocation, role in held.returning.items():
            self._add_claim(hold, role, -allocation.plain * sign)

    def _add_claim(self, hold: Hold, role: Role, amount: Vector) -> None:
        add_count(hold.claims, role, amount)
        add_count(self.claims, role, amount)

    def _link(self, hold: Hold) -> None:
        hold.request.holds[hold] = None
        self.requests.add(hold.request)

    def _unlink(self, hold: Hold) -> None:
        del hold.request.holds[hold]
        if not hold.request.holds:
            self.requests.remove(hold.request)

    # Questions. `request` is None for an ordinary offer.

    def binding(self, agent: Agent, client: Client, request: Request | None) -> list[Hold]:
        """Return the agent's holds that keep the client out. They note it, so that their reviews can let it in."""
        own, others = inf, []
        for hold in agent.holds:
            if hold.request is not request:
                others.append(hold)
            elif hold.serial < own:
                own = hold.serial
        holds = others and self._binding(others, client, request, own, agent)
        for hold in holds:
            hold.agents[agent].kept_out |= client.mask
        return holds

    def claims_against(self, client: Client, request: Request | None, agent: Agent) -> Counter[Role]:
        """Return the quota that is kept from the client on this agent, as a change in what roles consume."""
        claims, binding = Counter(self.claims), self.binding(agent, client, request)
        exempt = [hold for hold in agent.holds if hold not in binding]
        if request is not None and request.holds and not any(hold.request is request for hold in exempt):
            exempt.append(next(iter(request.holds)))  # The answer may take its place.
        for hold in exempt:
            claims.subtract(hold.claims)
        claims.update(self.awaited(client, request))
        return claims

    def awaited(self, client: Client, request: Request | None) -> Counter[Role]:
        """Return the quota that holds without agents keep from the client."""
        own = next(iter(request.holds)).serial if request is not None and request.holds else inf
        claims = Counter[Role]()
        for scope in client.role.path if self.without_agents else ():
            for hold in self._binding(self.without_agents.get(scope, ()), client, request, own):
                claims[hold.account] += self._vectors.beyond(hold.size, hold.request.client.role.top.reserved)
        return claims

    def beyond_limit(self, role: Role) -> list[Hold]:
        """Return the holds with agents in the role's subtree, youngest first, if together they exceed its limit."""
        claimed = sum([amount for account, amount in self.claims.items() if role in account.quota_path])
        if not self._vectors.beyond(role.consumed + claimed, role.limit) & role.limited:
            return []
        holders = self._clients.members(role.mask & self.requests.mask)
        holds = [hold for client in holders for it in self.requests.by_client[client] for hold in it.holds]
        return sorted([it for it in holds if it.agents], key=lambda it: -it.serial)

    def may_await_quota(self, request: Request, scope: Role, hold: Hold | None = None) -> bool:
        """Quota is gathered for one answer at a time, apart from those that may wait for ever.

        Without `hold`, the question is about a new one.
        """
        return all(it is hold for it in request.holds) and all(
            it.is_overdue and it.request.client is not request.client for it in self.without_agents.get(scope, ())
        )

    def waits_for_service(self, request: Request) -> bool:
        """Whether the request, or an equivalent one, has a hold that waits for a task which may never end."""
        if not request.is_gang:
            return False
        backfilled, holders = request.client.role.own.backfilled, self.requests.by_client.get(request.client, ())
        holds = [hold for it in holders if it.key == request.key for hold in it.holds]
        return any(hold.ready_at == inf or (hold.is_overdue and hold is backfilled) for hold in holds)

    def ends_in_time(self, hold: Hold, client: Client, request: Request | None) -> bool:
        """Whether the client's next task is expected to end before the holder could start."""
        return hold.open_until > self._time.now and self._is_in_time(hold, *self._run_times.guess(client, request))

    def takes_chances(self, hold: Hold) -> bool:
        """Whether a task of which nothing is known may be backfilled: the holder's start is a guess too, or far off."""
        return hold.is_overdue or hold.open_until - self._time.now > self._settings.set_aside_timeout

    def _is_in_time(self, hold: Hold, seconds: float, is_founded: bool) -> bool:
        return seconds <= hold.open_until - self._time.now and (is_founded or self.takes_chances(hold))

    def _binding(
        self, holds: Iterable[Hold], client: Client, request: Request | None, own: float, agent: Agent | None = None
    ) -> list[Hold]:
        """`own` is the serial of the request's oldest hold. The younger of two gives way, so neither waits for ever."""
        now, guess, binding = self._time.now, None, []
        for hold in holds:
            holder, is_younger = hold.request, hold.serial > own
            if holder is request or (request is None and holder.is_minimum and holder.client is client):
                continue
            if holder.client.role is client.role or self._quotas.below_guarantee.mask:
                if self.outranks(client, request, holder.client, holder):
                    continue
                is_younger = is_younger and not self.outranks(holder.client, holder, client, request)
            if is_younger:
                continue
            is_open = hold.open_until > now and (agent is None or hold.agents[agent].closed_until <= now)
            if not (is_open and self._is_in_time(hold, *(guess := guess or self._run_times.guess(client, request)))):
                binding.append(hold)
        return binding

    def outranks(self, client: Client, request: Request | None, other: Client, others: Request | None) -> bool:
        """Whether the first goes before the second whatever their shares: by a guarantee, or in their role's order."""
        if client.role is not other.role:
            guaranteed = self._quotas.below_guarantee.mask
            if not client.mask & guaranteed or other.mask & guaranteed:
                return False
            if others is None:
                return True
            # A hold leaves the amount of a guarantee free, so a smaller task than its own finds room elsewhere.
            need, vectors = request.need if request else client.next_task, self._vectors
            is_smaller = need and not vectors.fits(others.need, need)
            return not is_smaller and others.need & vectors.lanes_of(self._quotas.entitlement(client.role)) != 0
        if request is None or others is None or request.priority != others.priority:
            return (request.priority if request else 0) > (others.priority if others else 0)
        return client is other and request.position < others.position


def account_of(role: Role) -> Role:
    """Return the lowest role with quota on the path, or the root. To quota, all below that are one."""
    return role.quota_path[-1] if role.quota_path else role.path[-1]


def returning_of(held: HeldAgent) -> dict[Allocation, Role]:
    return {it: account_of(it.client.role) for it in held.blockers if isinstance(it, Allocation)}
