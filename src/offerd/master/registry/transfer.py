"""Converts between the registry's tables and Mesos's `Registry` message."""

from offerd.master.registry.tables import SCHEDULE, Registry, machine_key
from offerd.model.resources.decoding import from_messages
from offerd.model.resources.encoding import to_messages
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import registry_pb2 as stored
from offerd.wire.proto.maintenance_pb2 import Schedule


def export_registry(registry: Registry) -> stored.Registry:
    """The result lacks `machines`, which `agents.maintenance.list_machines` adds."""
    whole = stored.Registry(schedules=registry.schedule.values(), quota_configs=registry.quotas.values())
    for key, info in registry.agents.items():
        whole.slaves.slaves.add(info=info, drain_info=registry.drains.get(key), deactivated=key in registry.deactivated)
    for key, since in registry.unreachable.items():
        whole.unreachable.slaves.add(
            id=pb.AgentID.FromString(key),
            timestamp=since,
            drain_info=registry.drains.get(key),
            deactivated=key in registry.deactivated,
        )
    for key, since in registry.gone.items():
        whole.gone.slaves.add(id=pb.AgentID.FromString(key), timestamp=since)
    for weight in registry.weights.values():
        whole.weights.add(info=weight)
    return whole


def import_registry(registry: Registry, whole: stored.Registry) -> None:
    """Fill an empty registry. Resources and quotas in older formats are upgraded, which changes `whole`."""
    for agent in whole.slaves.slaves:
        resources = to_messages(from_messages(agent.info.resources))
        del agent.info.resources[:]
        agent.info.resources.extend(resources)
        registry.agents.put(agent.info.id.SerializeToString(), agent.info)
        _import_service_state(registry, agent.info.id, agent)
    for away in whole.unreachable.slaves:
        registry.unreachable.put(away.id.SerializeToString(), away.timestamp)
        _import_service_state(registry, away.id, away)
    for gone in whole.gone.slaves:
        registry.gone.put(gone.id.SerializeToString(), gone.timestamp)
    if windows := [window for schedule in whole.schedules for window in schedule.windows]:
        registry.schedule.put(SCHEDULE, Schedule(windows=windows))
    for machine in whole.machines.machines:
        if machine.info.mode == pb.MachineInfo.DOWN:
            registry.down_machines.put(machine_key(machine.info.id.hostname, machine.info.id.ip), machine.info.id)
    for weight in whole.weights:
        registry.weights.put(weight.info.role.encode(), weight.info)
    for quota in whole.quotas:
        amounts = {resource.name: resource.scalar for resource in quota.info.guarantee}
        whole.quota_configs.add(role=quota.info.role, guarantees=amounts, limits=amounts)
    for config in whole.quota_configs:
        registry.quotas.put(config.role.encode(), config)


def _import_service_state(
    registry: Registry, agent_id: pb.AgentID, entry: stored.Registry.Slave | stored.Registry.UnreachableSlave
) -> None:
    if entry.deactivated:
        registry.deactivated.put(agent_id.SerializeToString(), agent_id)
    if entry.HasField("drain_info"):
        registry.drains.put(agent_id.SerializeToString(), entry.drain_info)
