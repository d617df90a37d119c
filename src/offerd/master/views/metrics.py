"""The master's metrics. Gauges are read from its state, and counters from `Master.metrics`."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from operator import attrgetter
from typing import TypeVar
from urllib.parse import quote

from offerd.allocator import RoleView
from offerd.master.state.master import Master
from offerd.master.state.records import Framework
from offerd.model.metrics import Family, Sample, Samples, resource_samples
from offerd.model.resources.algebra import Quantities, to_float
from offerd.model.tasks import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

T = TypeVar("T")

RECORDS_PER_PAUSE = 32


def _gauge(name: str, meaning: str, *labels: str) -> Family:
    return Family(f"offerd_master_{name}", "gauge", meaning, labels)


def _counter(name: str, meaning: str, *labels: str) -> Family:
    return Family(f"offerd_master_{name}", "counter", meaning, labels)


def _histogram(name: str, meaning: str) -> Family:
    return Family(f"offerd_master_{name}_seconds", "histogram", meaning)


# The names, types and help texts for Prometheus.
ELECTED = _gauge("elected", "1 on the master that leads, and 0 on a standby.")
UPTIME = _gauge("uptime_seconds", "Time since this master began to lead, or since a standby started.")
SUBSCRIBERS = _gauge("event_subscribers", "Open streams of operator events.")

AGENTS = _gauge("agents", "Agents that are active, inactive or unreachable.", "state")
AGENTS_DISCONNECTED = _gauge("agents_disconnected", "Inactive agents whose connection has broken.")
AGENTS_IN_TRANSITION = _gauge("agents_in_transit", "Agents whose joining or leaving is being written to the registry.")
AGENT_REGISTRATIONS = _counter("agent_registrations", "Agents that joined as new, or returned.", "kind")
AGENT_REMOVALS = _counter("agent_removals", "Agents that were unhealthy, unregistered or replaced.", "reason")
FRAMEWORKS = _gauge("frameworks", "Frameworks that are active or inactive.", "state")
FRAMEWORKS_DISCONNECTED = _gauge("frameworks_disconnected", "Frameworks that are within their failover timeout.")

CAPACITY = _gauge("resource_capacity", "What the agents have. mem and disk are in MB.", "resource")
USED = _gauge("resource_used", "What tasks and executors hold.", "resource")
OFFERED = _gauge("resource_offered", "What is in outstanding offers.", "resource")
REVOCABLE_CAPACITY = _gauge("revocable_capacity", "The revocable part of what the agents have.", "resource")
REVOCABLE_USED = _gauge("revocable_used", "The revocable part of what tasks and executors hold.", "resource")

OFFERS = _gauge("offers_outstanding", "Offers that await an answer.")
REQUESTED = _gauge("requested_tasks", "Tasks that frameworks have requested, and have not been offered room for.")
TASKS = _gauge("tasks", "Tasks that have not ended.", "state")
TASKS_ENDED = _counter("tasks_ended", "Tasks that have ended.", "state")
TASK_REASONS = _counter(
    "task_end_reasons", "Tasks that ended or became unreachable for a stated reason.", "state", "source", "reason"
)
OPERATIONS = _gauge("operations", "Operations on resources, by their latest state.", "type", "state")
CALLS = _counter("calls", "Calls of subscribed frameworks.", "type")
MESSAGES = _counter("messages", "Messages of agents, and subscriptions of frameworks.", "type")
INVALID = _counter("invalid_messages", "Updates, acknowledgements and messages that were dropped.", "type")

OFFER_LATENCY = _histogram("offer_latency", "From resources being freed or asked for to the agent's next offer.")
OFFER_HELD = _histogram("offer_held", "From an offer to its being accepted, declined or rescinded.")
LAUNCH_LATENCY = _histogram("launch_latency", "From the ACCEPT of a task to its first TASK_RUNNING.")

ROLE_WEIGHT = _gauge("role_weight", "The weight of a role.", "role")
ROLE_SHARE = _gauge("role_dominant_share", "The dominant share of a role that has frameworks.", "role")
ROLE_FILTERS = _gauge("role_offer_filters", "Declined offers that are still refused.", "role")
ROLE_USED = _gauge("role_used", "What tasks and executors hold, in a role and below it.", "role", "resource")
ROLE_OFFERED = _gauge("role_offered", "What is offered, to a role and below it.", "role", "resource")
ROLE_CONSUMED = _gauge("role_consumed", "What counts against quota: reservations and other use.", "role", "resource")
ROLE_GUARANTEE = _gauge("role_guarantee", "The guarantee of a role's quota.", "role", "resource")
ROLE_LIMIT = _gauge("role_limit", "The limit of a role's quota.", "role", "resource")

_FRAMEWORK = ("framework_id", "framework")
FRAMEWORK_ACTIVE = _gauge("framework_active", "1 while a framework is subscribed and active.", *_FRAMEWORK)
FRAMEWORK_TASKS = _gauge("framework_tasks", "A framework's tasks that have not ended.", *_FRAMEWORK, "state")
FRAMEWORK_ENDED = _counter("framework_tasks_ended", "A framework's tasks that have ended.", *_FRAMEWORK, "state")
FRAMEWORK_OFFERS = _counter("framework_offers", "Offers sent, accepted, declined or rescinded.", *_FRAMEWORK, "event")


_OPERATION_TYPES = {it: name.lower() for name, it in pb.Offer.Operation.Type.items() if name != "UNKNOWN"}
_OPERATION_STATES = {
    number: name.removeprefix("OPERATION_").lower()
    for name, number in pb.OperationState.items()
    if number not in (pb.OPERATION_UNSUPPORTED, pb.OPERATION_UNKNOWN)
}
_CALL_MESSAGES = {
    Call.DECLINE: "decline_offers",
    Call.ACCEPT: "launch_tasks",
    Call.KILL: "kill_task",
    Call.MESSAGE: "framework_to_executor",
    Call.ACKNOWLEDGE: "status_update_acknowledgement",
    Call.ACKNOWLEDGE_OPERATION_STATUS: "operation_status_update_acknowledgement",
    Call.RECONCILE: "reconcile_tasks",
    Call.RECONCILE_OPERATIONS: "reconcile_operations",
    Call.REQUEST: "resource_request",
    Call.REVIVE: "revive_offers",
    Call.SUPPRESS: "suppress_offers",
    Call.TEARDOWN: "unregister_framework",
}
# Each kind of message that is counted as valid or invalid, and the name of its total.
_VALIDATED = {
    "executor_to_framework_messages": "executor_to_framework",
    "framework_to_executor_messages": "framework_to_executor",
    "operation_status_update_acknowledgements": "operation_status_update_acknowledgement",
    "operation_status_updates": "operation_status_update",
    "status_update_acknowledgements": "status_update_acknowledgement",
    "status_updates": "status_update",
}
_MESSAGES = (
    "authenticate deactivate_framework executor_to_framework exited_executor operation_status_update update_slave "
    "register_framework register_slave reregister_framework reregister_slave status_update unregister_slave"
)
# Monitors expect these, so each is listed from the start. Those of Mesos's event queues stay at zero.
_COUNTERS = (
    "dropped_messages event_queue_dispatches event_queue_http_requests event_queue_messages http_cache_hits "
    "recovery_slave_removals slave_registrations slave_removals slave_reregistrations "
    "slave_removals/reason_registered slave_removals/reason_unhealthy slave_removals/reason_unregistered "
    "slave_shutdowns_canceled slave_shutdowns_completed slave_shutdowns_scheduled "
    "slave_unreachable_canceled slave_unreachable_completed slave_unreachable_scheduled"
)
_COUNTER_FAMILIES = {
    "slave_registrations": (AGENT_REGISTRATIONS, ("new",)),
    "slave_reregistrations": (AGENT_REGISTRATIONS, ("returning",)),
    "slave_removals/reason_registered": (AGENT_REMOVALS, ("replaced",)),
    "slave_removals/reason_unhealthy": (AGENT_REMOVALS, ("unhealthy",)),
    "slave_removals/reason_unregistered": (AGENT_REMOVALS, ("unregistered",)),
}
_CALLS = {number: name.lower() for name, number in Call.Type.items() if name != "UNKNOWN"}
_EVENTS = {number: name.lower() for name, number in Event.Type.items() if name != "UNKNOWN"}
_STATES = {number: name.removeprefix("TASK_").lower() for number, name in TASK_STATE_NAMES.items()}


def metrics(master: Master) -> Samples:
    """Yield the metrics one at a time, so that a reader can pause."""
    yield from election_metrics(True, master.clock.time() - master.started_at)
    for part in (_counters, _agents_and_frameworks, _resources, _tasks, _operations, _latencies):
        yield from part(master)
    for name in master.allocator.role_names():
        yield from _role(master.allocator.role_view(name))
    if master.settings.publish_per_framework_metrics:
        for framework in [*master.frameworks.values(), *master.completed_frameworks.values()]:
            samples = _framework(framework)
            # A removed framework's metrics never change, and each label costs Prometheus memory, so it gets none.
            yield from (Sample(it.key, it.value) for it in samples if it) if framework.removed else samples


def election_metrics(leads: bool, uptime: float) -> Samples:
    """The metrics that a standby has too."""
    yield Sample("master/elected", leads, ELECTED)
    yield Sample("master/uptime_secs", uptime, UPTIME)


def _counters(master: Master) -> Samples:
    counts, calls = Counter(master.metrics.counts), Counter(master.metrics.calls)
    for name in _COUNTERS.split():
        yield Sample(f"master/{name}", counts[name], *_COUNTER_FAMILIES.get(name, (None, ())))
    for name in _MESSAGES.split():
        label = name.replace("slave", "agent")
        yield Sample(f"master/messages_{name}", counts[f"messages_{name}"], MESSAGES, (label,))
    for kind, name in _CALLS.items():
        if kind != Call.SUBSCRIBE:
            key = f"master/messages_{_CALL_MESSAGES[kind]}" if kind in _CALL_MESSAGES else ""
            yield Sample(key, calls[kind], CALLS, (name,))
    counts.update({f"messages_{name}": calls[kind] for kind, name in _CALL_MESSAGES.items()})
    for name, total in _VALIDATED.items():
        yield Sample(f"master/invalid_{name}", counts[f"invalid_{name}"], INVALID, (total,))
        yield Sample(f"master/valid_{name}", counts[f"messages_{total}"] - counts[f"invalid_{name}"])
    yield Sample("registrar/log/recovered", 1)
    yield Sample("allocator/event_queue_dispatches", 0)
    yield Sample("allocator/mesos/event_queue_dispatches", 0)


def _agents_and_frameworks(master: Master) -> Samples:
    yield Sample("master/outstanding_offers", len(master.offers), OFFERS)
    yield Sample("master/operator_event_stream_subscribers", len(master.subscribers.streams), SUBSCRIBERS)
    yield Sample("registrar/queued_operations", len(master.agents.in_transition()), AGENTS_IN_TRANSITION)
    yield Sample("master/slaves_unreachable", len(master.registry.unreachable), AGENTS, ("unreachable",))
    agents, frameworks = list(master.agents.values()), list(master.frameworks.values())
    # An agent that is removed during a pause has lost its account.
    active = yield from _count(agents, lambda it: not it.removed and it.account.active)
    connected = yield from _count(agents, attrgetter("connected"))
    yield from _by_state("slaves", len(agents), active, connected, AGENTS, AGENTS_DISCONNECTED)
    active = yield from _count(frameworks, attrgetter("account.active"))
    connected = yield from _count(frameworks, lambda it: it.stream is not None)
    yield from _by_state("frameworks", len(frameworks), active, connected, FRAMEWORKS, FRAMEWORKS_DISCONNECTED)
    requested = yield from _count(frameworks, lambda it: sum(request.missing for request in it.account.requests))
    yield Sample("", requested, REQUESTED)


def _count(records: Sequence[T], count_of: Callable[[T], int]) -> Generator[None, None, int]:
    total = 0
    for start in range(0, len(records), RECORDS_PER_PAUSE):
        total += sum(map(count_of, records[start : start + RECORDS_PER_PAUSE]))
        yield None
    return total


def _by_state(what: str, total: int, active: int, connected: int, by_state: Family, disconnected: Family) -> Samples:
    yield Sample(f"master/{what}_active", active, by_state, ("active",))
    yield Sample(f"master/{what}_inactive", total - active, by_state, ("inactive",))
    yield Sample(f"master/{what}_connected", connected)
    yield Sample(f"master/{what}_disconnected", total - connected, disconnected)


def _resources(master: Master) -> Samples:
    totals = master.allocator.totals()
    yield from resource_samples("master/{}", totals.total, totals.used, CAPACITY, USED)
    yield from resource_samples(
        "master/{}_revocable", totals.revocable_total, totals.revocable_used, REVOCABLE_CAPACITY, REVOCABLE_USED
    )
    for name in totals.total:
        yield Sample("", to_float(totals.offered.get(name, 0)), OFFERED, (name,))
    for name in ("cpus", "mem", "disk"):
        held = totals.used.get(name, 0) + totals.offered.get(name, 0)
        yield Sample(f"allocator/mesos/resources/{name}/total", to_float(totals.total.get(name, 0)))
        yield Sample(f"allocator/mesos/resources/{name}/offered_or_allocated", to_float(held))


def _tasks(master: Master) -> Samples:
    counts: Counter[int] = Counter()
    for framework in list(master.frameworks.values()):
        counts.update(_live_tasks(framework))
        yield None
    for (state, source, reason), count in list(master.metrics.task_ends.items()):
        if state in TERMINAL_TASK_STATES:
            counts[state] += count
        if reason is not None:
            path = (TASK_STATE_NAMES[state], pb.TaskStatus.Source.Name(source), pb.TaskStatus.Reason.Name(reason))
            labels = tuple(part.partition("_")[2].lower() for part in path)
            key = "/".join(("master", *path)).lower().replace("agent", "slave")
            yield Sample(key, count, TASK_REASONS, labels)
    for state, name in _STATES.items():
        if state != pb.TASK_UNKNOWN:
            family = TASKS_ENDED if state in TERMINAL_TASK_STATES else TASKS
            yield Sample(f"master/tasks_{name}", counts[state], family, (name,))


def _live_tasks(framework: Framework) -> dict[int, int]:
    return {it: framework.task_counts[it] for it in TASK_STATE_NAMES if it not in TERMINAL_TASK_STATES}


def _operations(master: Master) -> Samples:
    overall: Counter[str] = Counter()
    for kind, kind_name in _OPERATION_TYPES.items():
        if not kind_name.startswith("launch"):
            counts = {name: master.metrics.operations[kind, state] for state, name in _OPERATION_STATES.items()}
            total = sum(counts.values())
            overall.update(counts, total=total)
            yield Sample(f"master/operations/{kind_name}/total", total)
            for name, count in counts.items():
                family = OPERATIONS if total else None
                yield Sample(f"master/operations/{kind_name}/{name}", count, family, (kind_name, name))
    yield from (Sample(f"master/operations/{name}", count) for name, count in overall.items())


def _latencies(master: Master) -> Samples:
    yield from master.metrics.offer_latency.samples(OFFER_LATENCY)
    yield from master.metrics.offer_held.samples(OFFER_HELD)
    yield from master.metrics.launch_latency.samples(LAUNCH_LATENCY)


def _role(role: RoleView) -> Samples:
    def amounts(quantities: Quantities, family: Family | None, gauge: str = "") -> Samples:
        for name, amount in quantities.items():
            key = gauge and f"allocator/mesos/quota/roles/{role.name}/resources/{name}/{gauge}"
            yield Sample(key, to_float(amount), family, (role.name, name))

    label, used, offered = (role.name,), role.allocated.quantities, role.offered.quantities
    yield Sample("", role.weight, ROLE_WEIGHT, label)
    yield Sample(f"allocator/mesos/offer_filters/roles/{role.name}/active", role.filters, ROLE_FILTERS, label)
    if role.frameworks:
        yield Sample(f"allocator/mesos/roles/{role.name}/shares/dominant", role.share, ROLE_SHARE, label)
    yield from amounts(used, ROLE_USED)
    yield from amounts(offered, ROLE_OFFERED)
    yield from amounts(role.consumed, ROLE_CONSUMED, "consumed")
    yield from amounts(role.quota.guarantees, ROLE_GUARANTEE, "guarantee")
    yield from amounts(role.quota.limits, ROLE_LIMIT, "limit")
    if role.quota.guarantees:
        held = (role.allocated + role.offered).quantities
        yield from amounts({name: held.get(name, 0) for name in role.quota.guarantees}, None, "offered_or_allocated")


def _framework(framework: Framework) -> Samples:
    labels = (ids.text(framework.id), framework.info.name)
    prefix = f"master/frameworks/{quote(framework.info.name, safe='')}/{labels[0]}"
    yield Sample(f"{prefix}/subscribed", framework.account.active, FRAMEWORK_ACTIVE, labels)
    for group, names, counts in (
        ("calls", _CALLS, framework.call_counts),
        ("events", _EVENTS, framework.event_counts),
        ("operations", _OPERATION_TYPES, framework.operation_counts),
    ):
        yield Sample(f"{prefix}/{group}", sum(counts.values()))
        yield from (Sample(f"{prefix}/{group}/{name}", counts[number]) for number, name in names.items())
    for name in ("sent", "accepted", "declined", "rescinded"):
        count = framework.offer_counts[name]
        yield Sample(f"{prefix}/offers/{name}", count, FRAMEWORK_OFFERS, (*labels, name))
    for role in framework.roles:
        yield Sample(f"{prefix}/roles/{role}/suppressed", role in framework.account.suppressed_roles)
    for state, name in _STATES.items():
        count, has_ended = framework.task_counts[state], state in TERMINAL_TASK_STATES
        group, family = ("terminal", FRAMEWORK_ENDED) if has_ended else ("active", FRAMEWORK_TASKS)
        yield Sample(f"{prefix}/tasks/{group}/task_{name}", count, family if count else None, (*labels, name))
