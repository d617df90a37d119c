"""The master's metrics, by Mesos's names. Gauges are read from the state, and counters from its tallies."""

from collections import Counter
from collections.abc import Iterator
from urllib.parse import quote

from offerd.master.records import Framework
from offerd.master.state import Master
from offerd.model.scalars import to_float
from offerd.model.states import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

Metrics = Iterator[tuple[str, float]]

_RESOURCES = ("cpus", "gpus", "mem", "disk")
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
_JUDGED = {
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
# Monitors index these, so each is listed from the start. There are no queues, so those stay at zero.
_COUNTERS = (
    "dropped_messages event_queue_dispatches event_queue_http_requests event_queue_messages http_cache_hits "
    "recovery_slave_removals slave_registrations slave_removals slave_reregistrations "
    "slave_removals/reason_registered slave_removals/reason_unhealthy slave_removals/reason_unregistered "
    "slave_shutdowns_canceled slave_shutdowns_completed slave_shutdowns_scheduled "
    "slave_unreachable_canceled slave_unreachable_completed slave_unreachable_scheduled"
)


def metrics(master: Master) -> Metrics:
    """Made one at a time, so that a reader can pause."""
    for name, value in (*_counters(master), *_cluster(master), *_tasks(master), *_operations(master)):
        yield f"master/{name}", value
    yield "registrar/log/recovered", 1
    yield "registrar/queued_operations", len(master.agents_in_transit)
    yield from _allocator(master)
    if master.settings.publish_per_framework_metrics:
        for framework in [*master.frameworks.values(), *master.completed_frameworks.values()]:
            prefix = f"master/frameworks/{quote(framework.info.name, safe='')}/{ids.text(framework.id)}"
            yield from ((f"{prefix}/{name}", value) for name, value in _framework(framework))


def _counters(master: Master) -> Metrics:
    counts = Counter(master.counts)
    counts.update({f"messages_{name}": master.call_counts[kind] for kind, name in _CALL_MESSAGES.items()})
    for name in (*_COUNTERS.split(), *(f"messages_{it}" for it in (*_MESSAGES.split(), *_CALL_MESSAGES.values()))):
        yield name, counts[name]
    for name, total in _JUDGED.items():
        yield f"invalid_{name}", counts[f"invalid_{name}"]
        yield f"valid_{name}", counts[f"messages_{total}"] - counts[f"invalid_{name}"]


def _cluster(master: Master) -> Metrics:
    yield "elected", 1
    yield "uptime_secs", master.clock.time() - master.started_at
    yield "outstanding_offers", len(master.offers)
    yield "operator_event_stream_subscribers", len(master.watchers.streams)
    yield "slaves_unreachable", len(master.registry.unreachable)
    agents, frameworks = master.agents.values(), master.frameworks.values()
    yield from _split("slaves", "active", "inactive", [agent.account.active for agent in agents])
    yield from _split("slaves", "connected", "disconnected", [agent.connected for agent in agents])
    yield from _split("frameworks", "active", "inactive", [it.account.active for it in frameworks])
    yield from _split("frameworks", "connected", "disconnected", [it.stream is not None for it in frameworks])
    totals = master.allocator.totals()
    for infix, total, used in (
        ("", totals.total, totals.used),
        ("_revocable", totals.revocable_total, totals.revocable_used),
    ):
        for name in _RESOURCES:
            yield f"{name}{infix}_total", to_float(total.get(name, 0))
            yield f"{name}{infix}_used", to_float(used.get(name, 0))
            yield f"{name}{infix}_percent", used.get(name, 0) / total[name] if total.get(name) else 0


def _split(what: str, yes: str, no: str, answers: list[bool]) -> Metrics:
    yield f"{what}_{yes}", (count := sum(answers))
    yield f"{what}_{no}", len(answers) - count


def _tasks(master: Master) -> Metrics:
    counts: Counter[int] = Counter()
    for framework in master.frameworks.values():
        counts.update(_live_tasks(framework))
    for (state, source, reason), count in master.task_ends.items():
        if state in TERMINAL_TASK_STATES:
            counts[state] += count
        if reason is not None:
            path = (TASK_STATE_NAMES[state], pb.TaskStatus.Source.Name(source), pb.TaskStatus.Reason.Name(reason))
            yield "/".join(path).lower().replace("agent", "slave"), count
    for state, name in TASK_STATE_NAMES.items():
        if state != pb.TASK_UNKNOWN:
            yield name.lower().replace("task_", "tasks_"), counts[state]


def _live_tasks(framework: Framework) -> dict[int, int]:
    live: dict[int, int] = {it: framework.task_counts[it] for it in TASK_STATE_NAMES if it not in TERMINAL_TASK_STATES}
    live[pb.TASK_UNREACHABLE] = sum(it.state == pb.TASK_UNREACHABLE for it in framework.unreachable_tasks.values())
    return live


def _operations(master: Master) -> Metrics:
    overall: Counter[str] = Counter()
    for kind, kind_name in _OPERATION_TYPES.items():
        if not kind_name.startswith("launch"):
            counts = {name: master.operation_counts[kind, state] for state, name in _OPERATION_STATES.items()}
            counts["total"] = sum(counts.values())
            overall.update(counts)
            yield from ((f"operations/{kind_name}/{name}", count) for name, count in counts.items())
    yield from ((f"operations/{name}", count) for name, count in overall.items())


def _allocator(master: Master) -> Metrics:
    totals, prefix = master.allocator.totals(), "allocator/mesos"
    yield "allocator/event_queue_dispatches", 0
    yield f"{prefix}/event_queue_dispatches", 0
    for name in ("cpus", "mem", "disk"):
        yield f"{prefix}/resources/{name}/total", to_float(totals.total.get(name, 0))
        held = totals.used.get(name, 0) + totals.offered.get(name, 0)
        yield f"{prefix}/resources/{name}/offered_or_allocated", to_float(held)
    for role in map(master.allocator.role_view, master.allocator.role_names()):
        yield f"{prefix}/offer_filters/roles/{role.name}/active", role.filters
        for name, consumed in role.consumed.items():
            yield f"{prefix}/quota/roles/{role.name}/resources/{name}/consumed", to_float(consumed)
        if role.frameworks:
            yield f"{prefix}/roles/{role.name}/shares/dominant", role.share
        guarantees, limits = role.quota.guarantees, role.quota.limits
        for name in {*guarantees, *limits}:
            amounts = {"guarantee": guarantees.get(name), "limit": limits.get(name)}
            if name in guarantees:
                amounts["offered_or_allocated"] = (role.allocated + role.offered).quantities.get(name, 0)
            for gauge, amount in amounts.items():
                if amount is not None:
                    yield f"{prefix}/quota/roles/{role.name}/resources/{name}/{gauge}", to_float(amount)


def _framework(framework: Framework) -> Metrics:
    yield "subscribed", framework.account.active
    tallies = (
        ("calls", {it: name.lower() for name, it in Call.Type.items() if name != "UNKNOWN"}, framework.call_counts),
        ("events", {it: name.lower() for name, it in Event.Type.items() if name != "UNKNOWN"}, framework.event_counts),
        ("operations", _OPERATION_TYPES, framework.operation_counts),
    )
    for group, names, counts in tallies:
        yield group, sum(counts.values())
        yield from ((f"{group}/{name}", counts[number]) for number, name in names.items())
    for name in ("sent", "accepted", "declined", "rescinded"):
        yield f"offers/{name}", framework.offer_counts[name]
    for role in framework.roles:
        yield f"roles/{role}/suppressed", role in framework.account.suppressed_roles
    live = _live_tasks(framework)
    for state, name in TASK_STATE_NAMES.items():
        group = "active" if state in live else "terminal"
        yield f"tasks/{group}/{name.lower()}", live.get(state, framework.task_counts[state])
