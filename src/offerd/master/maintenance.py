"""Planned maintenance. A machine in the schedule is draining until an operator takes it down, and then up again."""

from collections.abc import Iterable, Iterator

from offerd.master.inverse_offers import set_window
from offerd.master.losses import remove_agent, shut_down
from offerd.master.machines import check_machines, describe, machine_key
from offerd.master.registry import SCHEDULE
from offerd.master.state import Master
from offerd.model.errors import InvalidError
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.maintenance_pb2 import ClusterStatus, Schedule, Window


def schedule_of(master: Master) -> Schedule:
    return master.registry.schedule.get(SCHEDULE, Schedule())


def recover_windows(master: Master) -> None:
    master.windows = {
        machine_key(machine): window.unavailability.SerializeToString()
        for window in schedule_of(master).windows
        for machine in window.machine_ids
    }


def update_schedule(master: Master, schedule: Schedule) -> None:
    for window in schedule.windows:
        if not window.machine_ids:
            raise InvalidError("List of machines in the maintenance window is empty")
        if window.unavailability.duration.nanoseconds < 0:
            raise InvalidError("Unavailability 'duration' is negative")
    scheduled = check_machines(machine for window in schedule.windows for machine in window.machine_ids)
    for key, machine in master.registry.down_machines.items():
        if key not in scheduled:
            raise InvalidError(f"Machine {describe(machine)} is down, and stays in the schedule until it is brought up")
    _store_schedule(master, schedule)


def start_maintenance(master: Master, machines: Iterable[pb.MachineID]) -> None:
    chosen = _scheduled(master, machines)
    for key, machine in chosen.items():
        if key in master.registry.down_machines:
            raise InvalidError(f"Machine {describe(machine)} is not in DRAINING mode and cannot be brought down")
    for key, machine in chosen.items():
        master.registry.down_machines.put(key, machine)
    for agent in [agent for agent in master.agents.values() if agent.machine in chosen and not agent.removed]:
        shut_down(master, agent.pid, "Operator initiated 'Machine DOWN'")
        remove_agent(master, agent, "Operator initiated 'Machine DOWN'")


def stop_maintenance(master: Master, machines: Iterable[pb.MachineID]) -> None:
    chosen = _scheduled(master, machines)
    for key, machine in chosen.items():
        if key not in master.registry.down_machines:
            raise InvalidError(f"Machine {describe(machine)} is not in DOWN mode and cannot be brought up")
    for key in chosen:
        master.registry.down_machines.discard(key)
    remaining = [
        Window(machine_ids=left, unavailability=window.unavailability)
        for window in schedule_of(master).windows
        if (left := [machine for machine in window.machine_ids if machine_key(machine) not in chosen])
    ]
    _store_schedule(master, Schedule(windows=remaining))


def maintenance_status(master: Master) -> ClusterStatus:
    status = ClusterStatus(down_machines=master.registry.down_machines.values())
    draining = {
        machine_key(machine): status.draining_machines.add(id=machine)
        for window in schedule_of(master).windows
        for machine in window.machine_ids
        if machine_key(machine) not in master.registry.down_machines
    }
    for agent, notices in master.notices.items():
        if agent.machine in draining:
            draining[agent.machine].statuses.extend(
                it.status for it in notices.values() if it.status.HasField("status")
            )
    return status


def _scheduled(master: Master, machines: Iterable[pb.MachineID]) -> dict[bytes, pb.MachineID]:
    if not (chosen := check_machines(machines)):
        raise InvalidError("List of machines is empty")
    for key, machine in chosen.items():
        if key not in master.windows:
            raise InvalidError(f"Machine {describe(machine)} is not part of a maintenance schedule")
    return chosen


def _store_schedule(master: Master, schedule: Schedule) -> None:
    master.registry.schedule.put(SCHEDULE, schedule)
    recover_windows(master)
    master.store.when_durable(lambda: master.spread(_apply_windows(master)))


def _apply_windows(master: Master) -> Iterator[None]:
    for agent in list(master.agents.values()):
        if not agent.removed:
            set_window(master, agent)
        yield
