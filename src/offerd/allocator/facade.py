"""The one class that the master calls."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, TypeAlias

from offerd.allocator.changes.acceptance import Acceptance
from offerd.allocator.changes.quotas import check_quotas_in_steps
from offerd.allocator.loop import Parts
from offerd.allocator.reports import audit, views, why
from offerd.allocator.requests.reading import Request, read_requests
from offerd.allocator.settings import AllocatorSettings, Listener
from offerd.allocator.state.records import Agent, Allocation, Framework, Offer
from offerd.allocator.state.roles import Quota
from offerd.allocator.state.subscription import Subscription, read_subscription
from offerd.model.constraints import Facts
from offerd.model.resources.algebra import Quantities, Resources
from offerd.model.resources.operations import Conversion
from offerd.model.services import Clock, Timer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints
from offerd.wire.steps import Job, Steps, finish

TIMER_SLACK = 0.001  # An event loop may wake a little early.

Use: TypeAlias = tuple[Resources, Any]  # With its owner.


class Allocator:
    """After any change it has the clock call `allocate` at the end of the turn. It reports to the listener."""

    def __init__(
        self, settings: AllocatorSettings, clock: Clock, listener: Listener, draw: Callable[[], float]
    ) -> None:
        self._clock, self._listener = clock, listener
        self._parts = Parts(settings, clock, listener, draw)
        self._agenda = self._parts.agenda
        # Agents whose total, offers, allocations or activity may have changed. The master empties the set.
        self.changed_agents = self._parts.ledger.changed_agents
        self._soon = False
        self._timer: Timer | None = None
        self._timer_at = inf
        self._stirred = False

    # Agents

    def add_agent(
        self, agent_id: bytes, info: pb.AgentInfo, total: Resources, owner: Any = None, *, active: bool = True
    ) -> Agent:
        """Call `charge` for the tasks of a returning agent in the same turn."""
        agent = Agent(agent_id, owner, Facts.of(info), active)
        self._change().fleet.add(agent, total)
        return agent

    def update_agent(self, agent: Agent, *, info: pb.AgentInfo | None = None, total: Resources | None = None) -> None:
        """If anything differs, its offers are rescinded. The total may be less than its tasks hold."""
        facts = agent.facts if info is None else Facts.of(info)
        self._change().fleet.update(agent, facts, agent.total if total is None else total)

    def activate_agent(self, agent: Agent) -> None:
        self._change().fleet.set_active(agent, True)

    def deactivate_agent(self, agent: Agent) -> None:
        self._change().fleet.set_active(agent, False)

    def remove_agent(self, agent: Agent) -> None:
        """Its allocations are released."""
        self._change().fleet.remove(agent)

    def clear_filters(self, agent: Agent, framework: Framework | None = None) -> None:
        self._change().filters.clear_agent(agent, framework.mask if framework else -1)

    def convert(self, agent: Agent, conversion: Conversion) -> None:
        """An operator's operation. It rescinds the offers in its way, or raises `ConflictError` and changes nothing."""
        self._change().fleet.convert_free(agent, conversion)

    def await_agents(self, count: int) -> None:
        """After a failover and `set_quotas`: so many agents are expected back."""
        self._change().fleet.await_agents(count)

    # Frameworks

    def add_framework(self, framework_id: bytes, owner: Any = None) -> Framework:
        """It is inactive and has no roles, which is enough for one that is known only from an agent's report."""
        return Framework(framework_id, owner)

    def read_subscription(
        self,
        info: pb.FrameworkInfo,
        suppressed_roles: Collection[str] = (),
        constraints: OfferConstraints | None = None,
    ) -> Subscription:
        """Raises `InvalidError`, and changes nothing."""
        return finish(self.read_subscription_in_steps(info, suppressed_roles, constraints))

    def read_subscription_in_steps(
        self, info: pb.FrameworkInfo, suppressed_roles: Collection[str], constraints: OfferConstraints | None
    ) -> Steps[Subscription]:
        return read_subscription(info, suppressed_roles, constraints, self._parts.settings.regex_limits)

    def require_room(self, framework: Framework | None, subscription: Subscription) -> None:
        """Raises `InvalidError` if the cluster has no room for so many roles. `framework` is None for a new one."""
        self._parts.roster.require_room(framework, subscription)

    def update_framework(self, framework: Framework, subscription: Subscription) -> None:
        self._change().roster.update(framework, subscription)

    def activate_framework(self, framework: Framework) -> None:
        self._change().roster.activate(framework)

    def deactivate_framework(self, framework: Framework) -> None:
        """Its offers are rescinded, and its filters and requests are cleared."""
        self._change().roster.deactivate(framework)

    def withdraw_framework(self, framework: Framework) -> Iterator[None]:
        """`deactivate_framework` in steps, from the first of which it is inactive. Call that to finish at once."""
        return self._changing(self._parts.roster.withdraw(framework))

    def remove_framework(self, framework: Framework) -> None:
        """Its allocations are released."""
        self._change().roster.remove(framework)

    def suppress(self, framework: Framework, roles: Collection[str] = ()) -> None:
        """No roles means all. Raises `InvalidError` for a role that it does not have."""
        self._change().roster.suppress(framework, roles)

    def revive(self, framework: Framework, roles: Collection[str] = ()) -> None:
        """No roles means all. Raises `InvalidError` for a role that it does not have."""
        self._change().roster.revive(framework, roles)

    def request(self, framework: Framework, messages: Sequence[pb.Request]) -> None:
        """Replace its open requests, or raise `InvalidError` and change nothing."""
        finish(self.request_in_steps(framework, messages))

    def request_in_steps(self, framework: Framework, messages: Sequence[pb.Request]) -> Steps[None]:
        """Do not go on with it once the framework's subscription have changed."""
        requests = yield from self._read_requests(framework, messages)
        parts = self._change()
        parts.matcher.replace(framework, requests if framework.active else [])
        for request in requests:
            parts.demand.wanting |= request.client.mask
        if requests:
            parts.conduct.rouse(framework)

    # Offers and allocations

    def accept(self, offers: Sequence[Offer]) -> Acceptance:
        """The offers are open and distinct, and of one framework, role and agent."""
        return Acceptance(self._change(), offers)

    def pause(self, acceptance: Acceptance) -> None:
        self._change()
        acceptance.pause()

    def resume(self, acceptance: Acceptance, is_wanted: bool = True) -> bool:
        """False if it has been cancelled, or is now."""
        self._change()
        if not is_wanted:
            acceptance.cancel()
        return acceptance.resume()

    def decline(self, offer: Offer, refuse_seconds: float) -> None:
        parts = self._change()
        parts.desk.take_back(offer)
        parts.contest.answered(offer)
        parts.conduct.declined(offer.client, offer.request is not None)
        parts.filters.add(offer.client, offer.agent, offer.resources, refuse_seconds)
        parts.agenda.returned(offer.agent)

    def discard(self, offer: Offer) -> None:
        """An invalid ACCEPT named it. It comes back without a filter, and counts toward being idle."""
        parts = self._change()
        parts.desk.take_back(offer)
        parts.conduct.declined(offer.client, False)
        parts.agenda.returned(offer.agent)

    def rescind(self, offer: Offer) -> None:
        self._change().desk.rescind([offer])

    def charge(self, agent: Agent, reported: Mapping[tuple[Framework, str], Sequence[Use]]) -> list[Allocation]:
        """For what a returning agent reports, by framework and role.

        Revocable resources that the agent does not have are lent ones.
        """
        parts = self._change()
        hold, allocations = parts.ledger.hold, []
        for (framework, role), uses in reported.items():
            client = parts.roster.client(framework, role)
            held = [hold(client, agent, resources, owner) for resources, owner in uses]
            parts.ledger.count_use(client, held, 1)
            allocations += held
        parts.fleet.take_from_free(agent, allocations)
        return allocations

    def release(self, allocation: Allocation) -> None:
        """Releasing it again does nothing."""
        if allocation.open:
            self._change().roster.release(allocation)

    # Roles

    @property
    def weights(self) -> Mapping[str, float]:
        return self._parts.roles.weights

    def set_weights(self, weights: Mapping[str, float]) -> None:
        parts = self._change()
        parts.roles.weights.update(weights)
        parts.cutter.delegation.forget()
        for name, weight in weights.items():
            if (role := parts.roles.by_name.get(name)) is not None:
                role.weight = weight
                parts.order.touch(role)

    @property
    def quotas(self) -> Mapping[str, Quota]:
        return self._parts.roles.quotas

    def check_quotas(self, quotas: Mapping[str, Quota], force: bool = False) -> None:
        """Raises `InvalidError` unless all of the changes may be made together."""
        finish(self.check_quotas_in_steps(quotas, force))

    def check_quotas_in_steps(self, quotas: Mapping[str, Quota], force: bool) -> Steps[None]:
        """No other change of quota may come between its steps, or before `set_quotas`."""
        parts, roles = self._parts, self._parts.roles
        capacity = parts.lanes.unpack(parts.quotas.capacity)

        def consumed(name: str) -> Quantities:
            return views.consumed(parts, roles.by_name.get(name))

        return check_quotas_in_steps(quotas, roles.quotas, parts.quotas.promised, capacity, consumed, force)

    def set_quotas(self, quotas: Mapping[str, Quota]) -> None:
        """An empty quota removes the role's. Offers that the new quotas forbid are rescinded."""
        finish(self.set_quotas_in_steps(quotas))

    def set_quotas_in_steps(self, quotas: Mapping[str, Quota]) -> Steps[None]:
        return self._changing(self._parts.set_quotas(quotas))

    def role_names(self) -> list[str]:
        return views.role_names(self._parts)

    def role_view(self, name: str) -> views.RoleView:
        return views.role_view(self._parts, name)

    def framework_view(self, framework: Framework) -> views.Held:
        return views.held(self._parts, framework.clients.values())

    def totals(self) -> views.Totals:
        return views.totals(self._parts)

    # Explanations

    def why_framework(self, framework: Framework, request_name: str | None = None) -> dict[str, Any]:
        """What stands between it and an offer. Raises `NotFoundError` if it has no request of that name."""
        self._agenda.now = self._clock.monotonic()
        return {"reasons": why.about_framework(self._parts, framework, request_name)}

    def why_never(self, framework: Framework, message: pb.Request) -> dict[str, Any] | None:
        """Why such a request could not be answered even on an empty cluster. Nothing is requested."""
        return why.never(self._parts, finish(self._read_requests(framework, [message]))[0])

    def why_request(self, request: Request) -> dict[str, Any]:
        """From a smaller sample of the agents, for those who ask about many requests."""
        self._agenda.now = self._clock.monotonic()
        return {"reasons": why.glance_at_request(self._parts, request)}

    def why_role(self, name: str) -> dict[str, Any]:
        self._agenda.now = self._clock.monotonic()
        return {"reasons": why.about_role(self._parts, name)}

    def check_invariants(self) -> None:
        audit.check_invariants(self._parts)

    # Work

    def allocate(self) -> None:
        """Do a bounded piece of work, tell the listener, and arrange to be called again when there is more."""
        parts = self._parts
        self._soon = False
        self._agenda.now = now = self._clock.monotonic()
        if self._stirred and parts.desk.stale:
            parts.contest.stir()
        self._stirred = False
        self._arrange(parts.work(), now)
        while parts.lender.victims:
            if (allocation := parts.lender.victims.pop(0)).open:
                self._listener.preempt(allocation)
        parts.desk.send()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = -inf

    def _read_requests(self, framework: Framework, messages: Sequence[pb.Request]) -> Steps[list[Request]]:
        client_of = partial(self._parts.roster.settled_client, framework)
        return read_requests(framework, messages, self._parts.settings.regex_limits, client_of)

    def _changing(self, steps: Job) -> Generator[None, None, None]:
        """Each step is a change."""
        self._change()
        for _ in steps:
            yield None
            self._change()

    def _change(self) -> Parts:
        self._agenda.now = self._clock.monotonic()
        self._stirred = True
        if not self._soon:
            self._soon = True
            self._clock.call_soon(self.allocate)
        return self._parts

    def _arrange(self, when: float, now: float) -> None:
        if when <= now:
            self._soon = True
            self._clock.call_soon(self.allocate)
        elif when < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._clock.call_later(when - now + TIMER_SLACK, self._ring), when

    def _ring(self) -> None:
        self._timer, self._timer_at = None, inf
        if not self._soon:
            self.allocate()
