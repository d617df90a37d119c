"""The one class that the master calls."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from offerd.allocator.changes import Changes
from offerd.allocator.changes.acceptance import Acceptance
from offerd.allocator.changes.agents import Reported
from offerd.allocator.changes.roles import check_quotas_in_steps
from offerd.allocator.holds import HoldGranter, Holds
from offerd.allocator.lending import Lending
from offerd.allocator.loop import AllocationLoop
from offerd.allocator.reports import audit, views
from offerd.allocator.reports.why import Explainer
from offerd.allocator.requests import Matcher, read_requests
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.stages import Stages
from offerd.allocator.stages.commit import Listener
from offerd.allocator.state import State
from offerd.allocator.state.records import Agent, Allocation, Client, Framework, Offer, Request
from offerd.allocator.state.roles import Quota
from offerd.allocator.state.subscription import Subscription, read_subscription
from offerd.model.constraints import Facts
from offerd.model.resources.algebra import Resources
from offerd.model.resources.operations import Conversion
from offerd.model.services import Clock
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints
from offerd.wire.steps import Job, Steps, finish

RECORDS_PER_ROLE = 2  # Or for each framework in a role, with a request.


class Allocator:
    """After any change, offers are made at the end of the event loop's turn, and passed to the listener."""

    def __init__(
        self, settings: AllocatorSettings, clock: Clock, listener: Listener, draw: Callable[[], float]
    ) -> None:
        self._state = state = State(settings, clock)
        self._stages = stages = Stages(state, listener, draw)
        holds = Holds(state, stages)
        granter = HoldGranter(state, stages, holds)
        lending = Lending(state, stages, holds, granter)
        self._matcher = matcher = Matcher(state, stages, holds, granter)
        self._changes = Changes(state, stages, holds, granter, lending, matcher)
        self._change = AllocationLoop(state, stages, holds, granter, lending, matcher, self._changes).begin_change
        self._explainer = Explainer(state, stages)
        # Agents whose total, offers, allocations or activity may have changed. The master empties the set.
        self.changed_agents = state.ledger.changed_agents

    # Agents

    def add_agent(
        self, agent_id: bytes, info: pb.AgentInfo, total: Resources, owner: Any = None, *, active: bool = True
    ) -> Agent:
        """For a returning agent, call `charge` with its tasks in the same turn."""
        agent = Agent(agent_id, owner, Facts.of(info), active)
        self._change().agents.add(agent, total)
        return agent

    def update_agent(self, agent: Agent, *, info: pb.AgentInfo | None = None, total: Resources | None = None) -> None:
        """If anything differs, the agent's offers are rescinded. The total may be less than its tasks use."""
        facts = agent.facts if info is None else Facts.of(info)
        self._change().agents.update(agent, facts, agent.total if total is None else total)

    def activate_agent(self, agent: Agent) -> None:
        self._change().agents.set_active(agent, True)

    def deactivate_agent(self, agent: Agent) -> None:
        self._change().agents.set_active(agent, False)

    def remove_agent(self, agent: Agent) -> None:
        """Remove the agent and release its allocations."""
        self._change().agents.remove(agent)

    def clear_filters(self, agent: Agent, framework: Framework | None = None) -> None:
        self._change()
        self._state.filters.clear_agent(agent, framework.mask if framework else -1)

    def convert(self, agent: Agent, conversion: Conversion) -> None:
        """Apply an operator's operation and rescind the offers in its way, or raise `ConflictError` and do nothing."""
        self._change().agents.convert_unused(agent, conversion)

    def await_agents(self, count: int) -> None:
        """Say how many agents are expected back after a failover. Call `set_quotas` first."""
        self._change().roles.await_agents(count)

    # Frameworks

    def add_framework(self, framework_id: bytes, owner: Any = None) -> Framework:
        """The framework starts inactive and without roles, which suits one known only from an agent's report."""
        return Framework(framework_id, owner)

    def read_subscription(
        self,
        info: pb.FrameworkInfo,
        suppressed_roles: Collection[str] = (),
        constraints: OfferConstraints | None = None,
    ) -> Subscription:
        """Validate a subscription for `update_framework`, or raise `InvalidError`. This changes nothing."""
        return finish(self.read_subscription_in_steps(info, suppressed_roles, constraints))

    def read_subscription_in_steps(
        self, info: pb.FrameworkInfo, suppressed_roles: Collection[str], constraints: OfferConstraints | None
    ) -> Steps[Subscription]:
        return read_subscription(info, suppressed_roles, constraints, self._state.settings.regex_limits)

    def require_room(self, framework: Framework | None, subscription: Subscription) -> None:
        """Raise `InvalidError` if the cluster has no room for that many roles. `framework` is None for a new one."""
        self._changes.frameworks.require_room(framework, subscription)

    def update_framework(self, framework: Framework, subscription: Subscription) -> None:
        self._change().frameworks.update(framework, subscription)

    def activate_framework(self, framework: Framework) -> None:
        self._change().frameworks.activate(framework)

    def deactivate_framework(self, framework: Framework) -> None:
        """Rescind the framework's offers, and clear its filters and requests."""
        finish(self._change().frameworks.deactivate_in_steps(framework))

    def deactivate_framework_in_steps(self, framework: Framework) -> Iterator[None]:
        """The framework is inactive from the first step."""
        return self._change_in_steps(self._changes.frameworks.deactivate_in_steps(framework))

    def remove_framework(self, framework: Framework) -> None:
        """Remove the framework and release its allocations."""
        self._change().frameworks.remove(framework)

    def suppress(self, framework: Framework, roles: Collection[str] = ()) -> None:
        """Naming no roles means all of them. Raise `InvalidError` for a role that the framework does not have."""
        self._change().frameworks.suppress(framework, roles)

    def revive(self, framework: Framework, roles: Collection[str] = ()) -> None:
        """Naming no roles means all of them. Raise `InvalidError` for a role that the framework does not have."""
        self._change().frameworks.revive(framework, roles)

    def request(self, framework: Framework, messages: Sequence[pb.Request]) -> None:
        """Replace the framework's open requests, or raise `InvalidError` and change nothing."""
        finish(self.request_in_steps(framework, messages))

    def request_in_steps(self, framework: Framework, messages: Sequence[pb.Request]) -> Steps[None]:
        """The caller must abandon these steps if the framework's subscription changes."""
        requests = yield from self._read_requests(framework, messages, framework.requests)
        changes = self._change()
        self._matcher.replace(framework, requests if framework.active else [])
        changes.activity.requested(framework, requests)

    # Offers and allocations

    def accept(self, offers: Sequence[Offer]) -> Acceptance:
        """The offers must be open and distinct, and of one framework, role and agent."""
        return Acceptance(self._state, self._stages, self._change(), offers)

    def pause(self, acceptance: Acceptance) -> None:
        self._change()
        acceptance.pause()

    def resume(self, acceptance: Acceptance, is_wanted: bool = True) -> bool:
        """Return False if the ACCEPT has been cancelled. One that is not wanted any more is cancelled now."""
        self._change()
        if not is_wanted:
            acceptance.cancel()
        return acceptance.resume()

    def decline(self, offer: Offer, refuse_seconds: float) -> None:
        changes = self._change()
        self._stages.commit.take_back(offer)
        changes.offer_timeouts.answered(offer)
        changes.activity.declined(offer.client, offer.request is not None)
        self._state.filters.add(offer.client, offer.agent, offer.resources, refuse_seconds)
        self._state.queue.offer_returned(offer.agent)

    def discard(self, offer: Offer) -> None:
        """Take back an offer that an invalid ACCEPT named. That counts as a decline, but sets no filter."""
        self._change().activity.declined(offer.client, False)
        self._stages.commit.take_back(offer)
        self._state.queue.offer_returned(offer.agent)

    def rescind(self, offer: Offer) -> None:
        self._change()
        self._stages.commit.rescind([offer])

    def charge(self, agent: Agent, reported: Iterable[Reported]) -> list[list[Allocation]]:
        """Allocate what a returning agent reports, and return the allocations of each group.

        Revocable resources that the agent does not have are taken to be lent.
        """
        return self._change().agents.charge(agent, reported)

    def release(self, allocation: Allocation) -> None:
        """Releasing an allocation again does nothing."""
        if allocation.open:
            self._change().frameworks.release(allocation)

    # Roles

    @property
    def weights(self) -> Mapping[str, float]:
        return self._state.roles.weights

    def set_weights(self, weights: Mapping[str, float]) -> None:
        self._change().roles.set_weights(weights)

    @property
    def max_run_times(self) -> Mapping[str, float]:
        return self._state.run_times.maximums

    def max_run_time(self, role: str) -> float:
        """Return the least maximum of the role and its ancestors, in seconds. It is infinite if none has one."""
        return self._state.run_times.maximum(role)

    def set_max_run_times(self, maximums: Mapping[str, float | None]) -> None:
        """None removes a role's maximum. Tasks that run already keep the limit with which they started."""
        self._state.run_times.set_maximums(maximums)
        self._state.guesses.forget(self._state.clients.requesting)

    @property
    def quotas(self) -> Mapping[str, Quota]:
        return self._state.roles.quotas

    def check_quotas_in_steps(self, quotas: Mapping[str, Quota], force: bool) -> Steps[None]:
        """Raise `InvalidError` unless the changes may be made. No other may come before their `set_quotas`."""
        state = self._state
        capacity, consumed = state.vectors.unpack(state.totals.capacity), partial(views.consumed, state)
        return check_quotas_in_steps(quotas, state.roles.quotas, state.quotas.guarantee_sums, capacity, consumed, force)

    def set_quotas(self, quotas: Mapping[str, Quota]) -> None:
        """An empty quota removes the role's quota. Offers that the new quotas forbid are rescinded, youngest first."""
        finish(self.set_quotas_in_steps(quotas))

    def set_quotas_in_steps(self, quotas: Mapping[str, Quota]) -> Steps[None]:
        return self._change_in_steps(self._changes.roles.set_quotas(quotas))

    # Reports

    def role_names(self) -> list[str]:
        return views.role_names(self._state)

    def role_view(self, name: str) -> views.RoleView:
        return views.role_view(self._state, name)

    def framework_view(self, framework: Framework) -> views.Granted:
        return views.granted(self._state, framework.clients.values())

    def totals(self) -> views.Totals:
        return views.totals(self._state)

    def count_records(self) -> int:
        """Return about how many tasks would take as much memory as the roles and their frameworks do."""
        return RECORDS_PER_ROLE * (len(self._state.roles.by_name) + len(self._state.clients.by_index))

    def why_framework(self, framework: Framework, request_name: str | None = None) -> dict[str, Any]:
        """Explain why the framework gets no offer. Raise `NotFoundError` if it has no request of that name."""
        self._state.time.read()
        return {"reasons": self._explainer.about_framework(framework, request_name)}

    def why_never(self, framework: Framework, message: pb.Request) -> dict[str, Any] | None:
        """Explain why even an empty cluster could not answer such a request, if so. Nothing is requested."""
        return self._explainer.never(finish(self._read_requests(framework, [message], ()))[0])

    def why_request(self, subject: Request | Client) -> dict[str, Any]:
        """Explain a request, or a client's ordinary offers, from a small sample of the agents, to list many."""
        self._state.time.read()
        return {"reasons": self._explainer.briefly(subject)}

    def why_role(self, name: str) -> dict[str, Any]:
        self._state.time.read()
        return {"reasons": self._explainer.about_role(name)}

    def check_invariants(self) -> None:
        audit.check_invariants(self._state, self._stages)

    def _read_requests(
        self, framework: Framework, messages: Sequence[pb.Request], earlier: Sequence[Request]
    ) -> Steps[list[Request]]:
        client_of = partial(self._changes.frameworks.synced_client, framework)
        return read_requests(self._state, framework, messages, client_of, earlier)

    def _change_in_steps(self, steps: Job) -> Generator[None, None, None]:
        self._change()
        for _ in steps:
            yield None
            self._change()
