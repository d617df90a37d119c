"""Reads the agents, the policy and the load of a running cluster, and changes nothing there."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, inf

from offerd.allocator import Quota
from offerd.allocator.plugin import BUILT_IN, BUILT_IN_NAMES
from offerd.client import Constraint, Operator
from offerd.model.errors import ForbiddenError, InvalidError, NotFoundError
from offerd.model.resources.algebra import UNIT, Resources, to_thousandths
from offerd.model.resources.decoding import from_messages
from offerd.model.resources.kinds import Kind, plain_kind
from offerd.model.roles import DEFAULT_ROLE, lineage
from offerd.simulator.whatif.model import MAX_TASKS, AgentSpec, Job, Shape, Workload, amounts_of
from offerd.simulator.whatif.scenario.policy import FLAGS, ClusterPolicy
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call, Response

LIVE_SECONDS = 3600.0
FULL_LOAD_TASKS = 20_000  # The tasks of `full_load` are sized so that at most about this many fill the cluster.

_ACTIVE = (pb.TASK_STAGING, pb.TASK_STARTING, pb.TASK_RUNNING)

Capability = pb.FrameworkInfo.Capability
Demand = defaultdict[tuple[str, str], Counter[Shape]]  # Tasks, by the ID of the framework and the role.


@dataclass(frozen=True)
class LiveCluster:
    policy: ClusterPolicy
    plug_in: str
    workloads: list[Workload]
    roles: list[str]  # The roles that frameworks are subscribed to.
    notes: list[str]


async def read_live(master: str) -> LiveCluster:
    notes: list[str] = []
    async with Operator(master) as operator:
        is_offerd = await operator.is_offerd()
        state = (await operator.call(Call(type=Call.GET_STATE))).get_state
        domain = (await operator.call(Call(type=Call.GET_MASTER))).get_master.master_info.domain
        weights, quotas, flags = await operator.weights(), await operator.quotas(), await _flags(operator, notes)
        max_run_times = await operator.max_run_times()
        frameworks = {it.framework_info.id.value: it.framework_info for it in state.get_frameworks.frameworks}
        demand = _running(state)
        if is_offerd:
            for framework_id in frameworks:
                await _add_waiting(operator, framework_id, demand)
        else:
            notes.append("The master is Apache Mesos, which does not know what waits. The rules here are offerd's.")
    plug_in = flags.pop("allocator", BUILT_IN)
    policy = ClusterPolicy(
        name="live",
        agents=[AgentSpec(it.agent_info, _plain(it.total_resources)) for it in state.get_agents.agents if it.active],
        weights=weights,
        quotas={
            role: Quota(_in_thousandths(it.guarantees.items()), _in_thousandths(it.limits.items()))
            for role, it in quotas.items()
        },
        max_run_times=max_run_times,
        flags=flags,
        region=domain.fault_domain.region.name or None,
    )
    workloads = [
        _workload(frameworks.get(framework_id, pb.FrameworkInfo()), role, shapes)
        for (framework_id, role), shapes in sorted(demand.items())
    ]
    roles = [role for info in frameworks.values() for role in info.roles or [info.role]]
    return LiveCluster(policy, "" if plug_in in BUILT_IN_NAMES or not is_offerd else plug_in, workloads, roles, notes)


def full_load(policies: Sequence[ClusterPolicy], roles: Iterable[str]) -> list[Workload]:
    """A load in which every role wants the whole cluster, in small tasks. Parents with no framework want nothing."""
    agents, capacity = policies[-1].agents, policies[-1].capacity()
    named = {role for policy in policies for role in (*policy.weights, *policy.quotas)}
    named |= {kind.role for agent in agents for kind in agent.resources.scalars if kind.reserved}
    parents = {parent for role in (*named, *roles) for parent in lineage(role) if parent != role}
    if not (cpus := capacity.get("cpus")):
        raise InvalidError("No agent has cpus, so there is no usual task. Describe the load with [[workloads]].")
    sizes = [it.resources.quantities for it in agents if "cpus" in it.resources.quantities]
    size = min(ceil(cpus / UNIT / FULL_LOAD_TASKS) * UNIT, *(it["cpus"] for it in sizes))
    mem = min(it.get("mem", 0) * size // it["cpus"] for it in sizes)
    job = Job(0.0, Shape(amounts_of({"cpus": size / UNIT, "mem": mem / UNIT})), min(cpus // size, MAX_TASKS), [inf])
    busy = sorted((named - parents).union(roles)) or [DEFAULT_ROLE]
    return [Workload(name=role, role=role, jobs=[job], gpu_agents=True) for role in busy]


async def _flags(operator: Operator, notes: list[str]) -> dict[str, str]:
    try:
        listed = (await operator.call(Call(type=Call.GET_FLAGS))).get_flags.flags
    except ForbiddenError:
        notes.append("You may not view the master's flags, so their defaults stand in.")
        return {}
    # Mesos prints a list as { a, b }.
    return {flag.name: flag.value.strip("{ }") for flag in listed if flag.name in FLAGS}


def _in_thousandths(quantities: Iterable[tuple[str, float]]) -> dict[str, int]:
    return {name: to_thousandths(amount) for name, amount in quantities}


def _plain(messages: Iterable[pb.Resource]) -> Resources:
    """Keep only scalars and their reservations. A volume or a mounted disk becomes plain disk."""

    def without_disk_info(kind: Kind) -> Kind:
        return plain_kind(kind.name).with_reservations(kind.message().reservations) if kind.has_disk_info else kind

    return Resources(from_messages(messages).scalars).map_kinds(without_disk_info)


def _running(state: Response.GetState) -> Demand:
    demand = Demand(Counter)
    holders: list[pb.Task | pb.ExecutorInfo] = [task for task in state.get_tasks.tasks if task.state in _ACTIVE]
    holders += [executor.executor_info for executor in state.get_executors.executors]
    for holder in holders:
        exclusive = [it for it in holder.resources if not it.HasField("shared")]
        if amounts := tuple(sorted(from_messages(exclusive).quantities.items())):
            demand[holder.framework_id.value, exclusive[0].allocation_info.role or DEFAULT_ROLE][Shape(amounts)] += 1
    return demand


async def _add_waiting(operator: Operator, framework_id: str, demand: Demand) -> None:
    try:
        answer = await operator.get("/offerd/why", name=framework_id)
    except NotFoundError:  # The framework has just been removed.
        return
    for reason in (reason for subject in answer["subjects"] for reason in subject["reasons"]):
        sizes = {name: amount for name, amount in reason.get("slot", {}).items() if amount}
        if reason["code"] == "waiting" and sizes:
            simple = [text for text in reason["constraints"] if "=" in text.partition("~")[0]]
            constraints, gang = tuple(map(Constraint.parse, simple)), reason["slots"] * reason["together"]
            demand[framework_id, reason["role"]][Shape(amounts_of(sizes), constraints, gang)] += reason["slots"]


def _workload(info: pb.FrameworkInfo, role: str, shapes: Counter[Shape]) -> Workload:
    capabilities = {capability.type for capability in info.capabilities}
    borrows = Capability.REVOCABLE_RESOURCES in capabilities and not any(shape.gang for shape in shapes)
    jobs = [
        Job(0.0, shape, shape.gang or tasks, [inf])
        for shape, tasks in sorted(shapes.items(), key=lambda item: item[0].amounts, reverse=True)  # The largest first.
        for _ in range(tasks // shape.gang if shape.gang else 1)
    ]
    name = info.name if info.name.isprintable() else repr(info.name)
    gpus = Capability.GPU_RESOURCES in capabilities
    return Workload(name=name or role, role=role, jobs=jobs, offers=borrows, revocable=borrows, gpu_agents=gpus)
