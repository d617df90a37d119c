"""The master as far as the ACLs let one principal see it. The views read it as they do the real one.

`RestrictedMaster` has only the attributes that this module lists or filters, so a view that reads any other fails.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from offerd.allocator import Allocator, Client, Offer, Quota, Request
from offerd.allocator import Framework as Account
from offerd.master.registry.tables import Registry, Table
from offerd.master.registry.usage_history import UsageAccount
from offerd.master.state.frameworks import CompletedFrameworks
from offerd.master.state.master import InverseOffers, Master
from offerd.master.state.records import AgentListing, Dropped, Framework
from offerd.model.access.evaluator import Permits
from offerd.model.access.role_visibility import visible_info, visible_messages, visible_resources
from offerd.model.legacy_json import Json
from offerd.model.resources.algebra import Resources
from offerd.model.roles import DEFAULT_ROLE
from offerd.model.services import EventStream
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.master_pb2 import Event
from offerd.wire.proto.registry_pb2 import AgentLoss

VIEW_ACTIONS = ("view_frameworks", "view_tasks", "view_executors", "view_roles", "get_quotas")
# Attributes that say nothing of any one framework, task or role.
_PUBLIC = ("info", "settings", "services", "clock", "started_at", "backlog", "subscribers", "metrics")
# Attributes that a view may show only through a snapshot, `visible_agent` or `sees_account`.
_FOR_LISTINGS = ("agents", "earlier_listings", "usage")
_PUBLIC_TABLES = ("unreachable", "gone", "deactivated", "drains", "drain_notices", "schedule", "down_machines")
_WITHHELD = "This reason concerns a framework, a role or a quota that you may not view."
_OF_THE_SUBJECT = (
    "framework_id",
    "framework_name",
    "role",
    "request",
    "deciding",
    "waited",
    "expected_start",
    "outlook",
)


class RestrictedMaster(Master):
    """A read-only stand-in for `Master`. Nothing is filtered until it is asked for."""

    def __init__(self, master: Master, permits: Permits, shows_commands: bool = True) -> None:
        self._master, self.permits, self.shows_commands = master, permits, shows_commands
        vars(self).update({name: getattr(master, name) for name in (*_PUBLIC, *_FOR_LISTINGS)})
        self.registry = cast(Registry, _RestrictedRegistry(master.registry, permits))

    @property
    def allocator(self) -> Allocator:  # type: ignore[override]
        """This refers back to the view, so keeping it in an attribute would make a cycle."""
        return cast(Allocator, _RestrictedAllocator(self._master.allocator, self.permits, self._sees_id))

    @property
    def frameworks(self) -> dict[bytes, Framework]:  # type: ignore[override]
        return {key: it for key, it in self._master.frameworks.items() if self._sees(it)}

    @property
    def completed_frameworks(self) -> CompletedFrameworks:  # type: ignore[override]
        whole, visible = self._master.completed_frameworks, CompletedFrameworks(limit=0)
        visible.update({key: it for key, it in whole.items() if self._sees(it)})
        if self.permits.allow_all("view_frameworks"):
            visible.dropped = whole.dropped
            visible.dropped_tasks = whole.dropped_tasks if self.permits.allow_all("view_tasks") else Dropped()
        return visible

    @property
    def offers(self) -> dict[bytes, Offer]:  # type: ignore[override]
        holders = {it.account for it in self.frameworks.values()}
        return {key: it for key, it in self._master.offers.items() if it.framework in holders}

    @property
    def inverse_offers(self) -> InverseOffers:  # type: ignore[override]
        visible = InverseOffers()
        for agent, states in self._master.inverse_offers.by_agent.items():
            visible.by_agent[agent] = {framework: it for framework, it in states.items() if self._sees(framework)}
        return visible

    def sees_framework(self, info: pb.FrameworkInfo) -> bool:
        return _sees_framework(self.permits, info)

    def sees_tasks_of(self, info: pb.FrameworkInfo, user: bytes) -> bool:
        return _sees_tasks(self.permits, info, user)

    def sees_executors_of(self, info: pb.FrameworkInfo, user: bytes | None) -> bool:
        return self.permits.allow("view_executors", (user or b"").decode(errors="replace") or info.user, info.principal)

    def sees_account(self, who: UsageAccount) -> bool:
        allow = self.permits.allow
        return allow("view_frameworks", who.user, who.principal) and allow("view_roles", who.role)

    def framework(self, framework_id: bytes) -> Framework | None:
        framework = self._master.framework(framework_id)
        return framework if framework and self._sees(framework) else None

    def _sees(self, framework: Framework) -> bool:
        return self.sees_framework(framework.info)

    def _sees_id(self, framework_id: bytes) -> bool:
        return self.framework(framework_id) is not None

    def visible_agent(self, agent: AgentListing) -> AgentListing:
        """The listing without hidden roles. The last reader's version is cached, with what was rendered from it."""
        if agent.restricted is None or agent.restricted[0] is not self.permits:
            agent.restricted = self.permits, self._redacted(agent)
        return agent.restricted[1] or agent

    def _redacted(self, agent: AgentListing) -> AgentListing | None:
        """A copy of the listing without hidden roles, or None if there is nothing to hide."""
        permits = self.permits

        def by_role(held: dict[str, Resources]) -> dict[str, Resources]:
            shown: dict[str, Resources] = {}
            for role, resources in held.items():
                # A user sees how full an agent is, with what hidden roles hold under the default role's name.
                if name := role if permits.allow("view_roles", role) else permits.user and DEFAULT_ROLE:
                    visible = visible_resources(permits, resources)
                    shown[name] = shown[name] + visible if name in shown else visible
            return shown

        total, used, offered = visible_resources(permits, agent.total), by_role(agent.used), by_role(agent.offered)
        if (total, used, offered) == (agent.total, agent.used, agent.offered):
            return None
        has_reservations = any(it.reserved for it in agent.total.kinds())
        info = self.visible_encoded_info(agent.encoded_info) if has_reservations else agent.encoded_info
        return replace(agent, encoded_info=info, total=total, used=used, offered=offered)

    def visible_encoded_info(self, encoded: bytes) -> bytes:
        return visible_info(self.permits, pb.AgentInfo.FromString(encoded)).SerializePartialToString()


class _RestrictedRegistry:
    def __init__(self, registry: Registry, permits: Permits) -> None:
        self._registry, self._permits, self.agents = registry, permits, _RestrictedAgents(registry.agents, permits)
        self.losses = _RestrictedLosses(registry.losses, permits)
        vars(self).update({name: getattr(registry, name) for name in _PUBLIC_TABLES})

    @property
    def weights(self) -> dict[bytes, Any]:
        return self._by_role("view_roles", self._registry.weights)

    @property
    def quotas(self) -> dict[bytes, Any]:
        return self._by_role("get_quotas", self._registry.quotas)

    def _by_role(self, action: str, table: Mapping[bytes, Any]) -> dict[bytes, Any]:
        return {role: table[role] for role in table if self._permits.allow(action, role.decode())}


class _RestrictedAgents(Table[pb.AgentInfo]):
    def __init__(self, table: Table[pb.AgentInfo], permits: Permits) -> None:
        self._table, self._permits, self.encoded = table, permits, table.encoded

    def __getitem__(self, key: bytes) -> pb.AgentInfo:
        return visible_info(self._permits, self._table[key])


class _RestrictedLosses(Table[AgentLoss]):
    def __init__(self, table: Table[AgentLoss], permits: Permits) -> None:
        self._table, self._permits, self.encoded = table, permits, table.encoded

    def __getitem__(self, key: bytes) -> AgentLoss:
        loss, permits = self._table[key], self._permits
        visible = [
            AgentLoss.Work(framework=it.framework, tasks=tasks)
            for it in loss.work
            if _sees_framework(permits, it.framework)
            and (tasks := [task for task in it.tasks if _sees_tasks(permits, it.framework, task.user)])
        ]
        del loss.work[:]
        loss.work.extend(visible)
        return loss


def _sees_framework(permits: Permits, info: pb.FrameworkInfo) -> bool:
    return permits.allow("view_frameworks", info.user, info.principal)


def _sees_tasks(permits: Permits, info: pb.FrameworkInfo, user: bytes) -> bool:
    return permits.allow("view_tasks", user.decode(errors="replace") or info.user, info.principal)


class _RestrictedAllocator:
    def __init__(self, allocator: Allocator, permits: Permits, sees_framework: Callable[[bytes], bool]) -> None:
        self._allocator, self._permits, self._sees_framework = allocator, permits, sees_framework
        # `totals` is of the whole cluster, and `framework_view` is only given frameworks that are visible.
        self.totals, self.framework_view = allocator.totals, allocator.framework_view

    def role_names(self) -> Iterable[str]:
        return [name for name in self._allocator.role_names() if self._permits.allow("view_roles", name)]

    def why_framework(self, account: Account, request: str | None) -> Json:
        return self._explanation(self._allocator.why_framework(account, request))

    def why_request(self, subject: Request | Client) -> Json:
        return self._explanation(self._allocator.why_request(subject))

    def why_role(self, name: str) -> Json:
        return self._explanation(self._allocator.why_role(name))

    def _explanation(self, explanation: Json) -> Json:
        return explanation | {"reasons": [self._shown(it) for it in explanation["reasons"]]}

    def _shown(self, reason: Json) -> Json:
        """A reason that names a hidden framework or role keeps only its code, and what it says of a visible subject."""
        if not self._names_hidden(reason):
            return reason
        of_subject = {key: reason[key] for key in _OF_THE_SUBJECT if key in reason}
        return {"code": reason["code"], "message": _WITHHELD} | ({} if self._names_hidden(of_subject) else of_subject)

    def _names_hidden(self, value: object) -> bool:
        if not isinstance(value, dict):
            return isinstance(value, list) and any(map(self._names_hidden, value))
        with_quota = [*filter(None, [value.get("at_role")]), *value.get("guarantees", ())]
        roles = [*filter(None, [value.get("role")]), *with_quota]
        return (
            ("framework_id" in value and not self._sees_framework(ids.encode(value["framework_id"])))
            or not all(self._permits.allow("view_roles", role) for role in roles)
            or not all(self._permits.allow("get_quotas", role) for role in with_quota)
            or any(map(self._names_hidden, value.values()))
        )

    def role_view(self, name: str) -> Any:
        role = self._allocator.role_view(name)
        quota = role.quota if self._permits.allow("get_quotas", name) else Quota()
        frameworks = [it for it in role.frameworks if self._sees_framework(it.id)]
        held_by = [it for it in role.held_by if not self._names_hidden({"at_role": it.role})]
        return replace(role, quota=quota, frameworks=frameworks, held_by=held_by)


class RestrictedStream:
    """An `EventStream` that passes on those of the operator API's events that its reader may see."""

    def __init__(self, stream: EventStream, master: RestrictedMaster) -> None:
        self._stream, self._master, self._permits = stream, master, master.permits

    def send(self, event: bytes) -> None:
        parsed = Event.FromString(event)
        if parsed.type == Event.AGENT_ADDED:
            self._stream.send(self._without_hidden_roles(parsed))
        elif self._is_visible(parsed):
            self._stream.send(event)

    def close(self) -> None:
        self._stream.close()

    def _is_visible(self, event: Event) -> bool:
        match event.type:
            case Event.TASK_ADDED:
                task = views.Task.FromString(event.task_added.task.SerializePartialToString())
                framework = self._master.framework(task.framework_id)
                return framework is not None and self._master.sees_tasks_of(framework.info, task.user)
            case Event.TASK_UPDATED:
                return self._sees_update(event.task_updated)
            case Event.FRAMEWORK_ADDED | Event.FRAMEWORK_UPDATED:
                listed = event.framework_added if event.type == Event.FRAMEWORK_ADDED else event.framework_updated
                return self._master.sees_framework(listed.framework.framework_info)
            case Event.FRAMEWORK_REMOVED:
                return self._master.sees_framework(event.framework_removed.framework_info)
        return event.type == Event.AGENT_REMOVED

    def _sees_update(self, update: Event.TaskUpdated) -> bool:
        if (framework := self._master.framework(update.framework_id.SerializeToString())) is None:
            return False
        task_id = update.status.task_id.SerializeToString()
        if task := framework.tasks.get(task_id) or framework.unreachable_tasks.get(task_id):
            return self._master.sees_tasks_of(framework.info, task.listing.user)
        # The task's account is not known any more, which matters only to the ACLs.
        is_own = self._permits.user is not None and self._master.sees_tasks_of(framework.info, b"")
        return is_own or self._permits.allow_all("view_tasks")

    def _without_hidden_roles(self, event: Event) -> bytes:
        agent = event.agent_added.agent
        agent.agent_info.CopyFrom(visible_info(self._permits, agent.agent_info))
        for resources in (agent.total_resources, agent.allocated_resources, agent.offered_resources):
            visible = visible_messages(self._permits, resources)
            del resources[:]
            resources.extend(visible)
        return event.SerializeToString()
