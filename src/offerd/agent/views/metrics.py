"""The agent's samples. Gauges are counted from the records when they are asked for."""

from collections import Counter

from offerd.agent.state.agent import Agent
from offerd.model.metrics import Family, Sample, Samples, resource_samples
from offerd.model.resources.algebra import Resources
from offerd.model.resources.decoding import from_messages
from offerd.wire.proto import mesos_pb2 as pb

UPTIME = Family("offerd_agent_uptime_seconds", "gauge", "Time since the agent started.")
RECOVERY = Family("offerd_agent_recovery_seconds", "gauge", "How long it took to recover its tasks at the start.")
REGISTERED = Family("offerd_agent_registered", "gauge", "1 while the agent is registered with a master.")
FRAMEWORKS = Family("offerd_agent_frameworks", "gauge", "Frameworks that have something here.")
TASKS = Family("offerd_agent_tasks", "gauge", "Tasks that have not ended.", ("state",))
TASKS_ENDED = Family("offerd_agent_tasks_ended", "counter", "Tasks that have ended.", ("state",))
EXECUTORS = Family("offerd_agent_executors", "gauge", "Executors, with one for each command task.", ("state",))
EXECUTORS_ENDED = Family("offerd_agent_executors_ended", "counter", "Executors that have ended.")
LAUNCH_ERRORS = Family("offerd_agent_launch_errors", "counter", "Containers that could not be started.")
MESSAGES = Family("offerd_agent_messages", "counter", "Status updates and framework messages.", ("type", "outcome"))
LAUNCH_LATENCY = Family(
    "offerd_agent_launch_latency_seconds", "histogram", "From a task's arrival to its first TASK_RUNNING."
)
CAPACITY = Family("offerd_agent_resource_capacity", "gauge", "What it has. mem and disk are in MB.", ("resource",))
USED = Family("offerd_agent_resource_used", "gauge", "What tasks and executors hold.", ("resource",))
REVOCABLE_CAPACITY = Family("offerd_agent_revocable_capacity", "gauge", "What more it has, revocably.", ("resource",))
REVOCABLE_USED = Family("offerd_agent_revocable_used", "gauge", "What more they hold, revocably.", ("resource",))
# The host gives the values of these.
FETCHES = Family("offerd_agent_fetches", "counter", "Tasks whose files were fetched, or could not be.", ("outcome",))
CACHE_CAPACITY = Family("offerd_agent_fetch_cache_capacity_bytes", "gauge", "The limit of the fetcher's cache.")
CACHE_USED = Family("offerd_agent_fetch_cache_used_bytes", "gauge", "The size of the fetcher's cache.")
SANDBOX_AGE = Family("offerd_agent_sandbox_max_age_seconds", "gauge", "How long sandboxes are kept at present.")
SANDBOXES_KEPT = Family("offerd_agent_sandboxes_kept", "gauge", "Sandboxes of ended tasks that await removal.")
REMOVALS = Family("offerd_agent_sandbox_removals", "counter", "Removals of old sandboxes.", ("outcome",))

_COUNTERS: dict[str, tuple[Family | None, tuple[str, ...]]] = {
    **{f"tasks_{state}": (TASKS_ENDED, (state,)) for state in ("finished", "failed", "killed", "lost", "gone")},
    **{
        f"{outcome}_{kind}s": (MESSAGES, (kind, outcome))
        for kind in ("status_update", "framework_message")
        for outcome in ("valid", "invalid")
    },
    "executors_terminated": (EXECUTORS_ENDED, ()),
    "container_launch_errors": (LAUNCH_ERRORS, ()),
    "executors_preempted": (None, ()),
    "recovery_errors": (None, ()),
}
_ENDS_WITHOUT_KEY = ("dropped", "error", "gone_by_operator")  # Only Prometheus is given these.
_LIVE_STATES = ("staging", "starting", "running", "killing")
_LIVE_PHASES = ("registering", "running", "terminating")


def metrics(agent: Agent) -> Samples:
    yield Sample("slave/uptime_secs", agent.clock.time() - agent.started_at, UPTIME)
    yield Sample("slave/registered", agent.registered, REGISTERED)
    yield Sample("slave/frameworks_active", len(agent.frameworks), FRAMEWORKS)
    if agent.recovered_at is not None:
        yield Sample("slave/recovery_time_secs", agent.recovered_at - agent.started_at, RECOVERY)
    for name, (family, labels) in _COUNTERS.items():
        yield Sample(f"slave/{name}", agent.counts[name], family, labels)
    for name in _ENDS_WITHOUT_KEY:
        yield Sample("", agent.counts[f"tasks_{name}"], TASKS_ENDED, (name,))
    states = Counter(task.state for task in agent.tasks())
    for name in _LIVE_STATES:
        yield Sample(f"slave/tasks_{name}", states[pb.TaskState.Value(f"TASK_{name.upper()}")], TASKS, (name,))
    phases = Counter(executor.phase.value for executor in agent.executors.values() if not executor.parent)
    for name in _LIVE_PHASES:
        yield Sample(f"slave/executors_{name}", phases[name], EXECUTORS, (name,))
    yield from agent.launch_latency.samples(LAUNCH_LATENCY)
    in_use = _in_use(agent)
    for key, keep, capacity, use in (
        ("slave/{}", lambda kind: not kind.revocable, CAPACITY, USED),
        ("slave/{}_revocable", lambda kind: kind.revocable, REVOCABLE_CAPACITY, REVOCABLE_USED),
    ):
        total, used = agent.total.filter(keep).quantities, in_use.filter(keep).quantities
        yield from resource_samples(key, total, used, capacity, use)


def _in_use(agent: Agent) -> Resources:
    tasks = [pb.Task.FromString(task.body).resources for task in agent.tasks() if task.has_resources]
    executors = [pb.ExecutorInfo.FromString(executor.info).resources for executor in agent.executors.values()]
    return from_messages(resource for resources in (*tasks, *executors) for resource in resources)
