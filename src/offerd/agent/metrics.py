"""The agent's metrics, under Mesos's names. Gauges are counted from the records when they are asked for."""

from collections import Counter

from offerd.agent.state import Agent
from offerd.model.resource_decoding import from_messages
from offerd.model.resources import Resources
from offerd.model.scalars import to_float
from offerd.wire.proto import mesos_pb2 as pb

_COUNTERS = (
    *("tasks_finished", "tasks_failed", "tasks_killed", "tasks_lost", "tasks_gone"),
    *("executors_terminated", "executors_preempted", "container_launch_errors", "recovery_errors"),
    *("valid_status_updates", "invalid_status_updates", "valid_framework_messages", "invalid_framework_messages"),
)
_LIVE_STATES = ("staging", "starting", "running", "killing")
_LIVE_PHASES = ("registering", "running", "terminating")
_RESOURCES = ("cpus", "gpus", "mem", "disk")


def snapshot(agent: Agent) -> dict[str, float]:
    states = Counter(task.state for task in agent.tasks())
    phases = Counter(executor.phase.value for executor in agent.runs.values() if not executor.parent)
    values: dict[str, float] = {
        "uptime_secs": agent.clock.time() - agent.started_at,
        "registered": agent.registered,
        "frameworks_active": len(agent.frameworks),
        **{name: agent.counts[name] for name in _COUNTERS},
        **{f"tasks_{name}": states[pb.TaskState.Value(f"TASK_{name.upper()}")] for name in _LIVE_STATES},
        **{f"executors_{name}": phases[name] for name in _LIVE_PHASES},
        **_resources(agent.total, _in_use(agent)),
    }
    if agent.recovered_at is not None:
        values["recovery_time_secs"] = agent.recovered_at - agent.started_at
    return {f"slave/{name}": float(value) for name, value in values.items()}


def _in_use(agent: Agent) -> Resources:
    tasks = [pb.Task.FromString(task.body).resources for task in agent.tasks() if not task.ended]
    executors = [pb.ExecutorInfo.FromString(executor.info).resources for executor in agent.runs.values()]
    return from_messages(resource for resources in (*tasks, *executors) for resource in resources)


def _resources(total: Resources, used: Resources) -> dict[str, float]:
    values: dict[str, float] = {}
    for infix, keep in (("", lambda kind: not kind.revocable), ("_revocable", lambda kind: kind.revocable)):
        totals, uses = total.filter(keep).quantities, used.filter(keep).quantities
        for name in _RESOURCES:
            whole, part = to_float(totals.get(name, 0)), to_float(uses.get(name, 0))
            values |= {f"{name}{infix}_total": whole, f"{name}{infix}_used": part}
            values[f"{name}{infix}_percent"] = part / whole if whole else 0
    return values
