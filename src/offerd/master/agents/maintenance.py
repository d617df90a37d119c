"""Planned maintenance. A machine in the schedule is draining until an operator takes it down, and then up again.

The caller runs one change at a time.
"""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address

from offerd.master.agents.removal import remove_agent, shut_down
from offerd.master.offers.inverse_offers import set_window
from offerd.master.registry.tables import SCHEDULE, machine_key
from offerd.master.state.master import Master
from offerd.model.errors import InvalidError
from offerd.wire.framing import fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.maintenance_pb2 import ClusterStatus, Schedule
from offerd.wire.proto.registry_pb2 import Registry
from offerd.wire.steps import Job, Steps, finish, map_in_steps


def _stored_schedule(master: Master) -> Schedule:
    return master.registry.schedule.get(SCHEDULE) or Schedule()


def encoded_schedule(master: Master) -> Steps[bytes]:
    yield from ()
    return master.registry.schedule.encoded.get(SCHEDULE, b"")


def recover_windows(master: Master) -> None:
    master.windows = finish(_windows_of(_stored_schedule(master)))


def update_schedule(master: Master, schedule: Schedule) -> Job:
    for window in schedule.windows:
        if not window.machine_ids:
            raise InvalidError("List of machines in the maintenance window is empty")
        if window.unavailability.duration.nanoseconds < 0:
            raise InvalidError("Unavailability 'duration' is negative")
        yield None
    scheduled = yield from _check_machines(machine for window in schedule.windows for machine in window.machine_ids)
    down = master.registry.down_machines
    if (key := next((key for key in down if key not in scheduled), None)) is not None:
        raise InvalidError(f"Machine {_describe(down[key])} is down, and stays in the schedule until it is brought up")
    _store_schedule(master, schedule, (yield from _windows_of(schedule)))


def start_maintenance(master: Master, machines: Iterable[pb.MachineID]) -> Job:
    chosen, down = (yield from _scheduled(master, machines)), master.registry.down_machines
    for key, machine in chosen.items():
        if key in down:
            raise InvalidError(f"Machine {_describe(machine)} is not in DRAINING mode and cannot be brought down")
    records = yield from map_in_steps(pb.MachineID.SerializeToString, chosen.values())
    for key, record in zip(chosen, records, strict=True):
        down.put_encoded(key, record)
    for agent in [agent for agent in master.agents.values() if agent.machine in chosen]:
        if not agent.removed:
            shut_down(master, agent.pid, "Operator initiated 'Machine DOWN'")
            remove_agent(master, agent.id, agent.hostname, "Operator initiated 'Machine DOWN'")
        yield None


def stop_maintenance(master: Master, machines: Iterable[pb.MachineID]) -> Job:
    chosen, remaining = (yield from _scheduled(master, machines)), Schedule()
    for key, machine in chosen.items():
        if key not in master.registry.down_machines:
            raise InvalidError(f"Machine {_describe(machine)} is not in DOWN mode and cannot be brought up")
    for window in _stored_schedule(master).windows:
        keys = yield from map_in_steps(_key, window.machine_ids)
        if left := [machine for key, machine in zip(keys, window.machine_ids, strict=True) if key not in chosen]:
            remaining.windows.add(machine_ids=left, unavailability=window.unavailability)
        yield None
    windows = yield from _windows_of(remaining)
    for key in chosen:
        master.registry.down_machines.discard(key)
    _store_schedule(master, remaining, windows)


def maintenance_status(master: Master) -> Steps[bytes]:
    """Encode a `ClusterStatus`."""
    down, status, draining = master.registry.down_machines.encoded.copy(), ClusterStatus(), {}
    for window in _stored_schedule(master).windows:
        for machine in window.machine_ids:
            if (key := _key(machine)) not in down:
                draining[key] = status.draining_machines.add(id=machine)
            yield None
    for agent, states in list(master.inverse_offers.by_agent.items()):
        if agent.machine in draining:
            draining[agent.machine].statuses.extend(it.status for it in states.values() if it.status.HasField("status"))
        yield None
    return status.SerializeToString() + fields(ClusterStatus.DOWN_MACHINES_FIELD_NUMBER, list(down.values()))


def list_machines(master: Master, exported: Registry) -> Steps[None]:
    """Add `machines` to an exported registry. Mesos lists each scheduled machine there again, with its mode."""
    down = set(master.registry.down_machines)
    for window in (window for schedule in exported.schedules for window in schedule.windows):
        for machine in window.machine_ids:
            mode = pb.MachineInfo.DOWN if _key(machine) in down else pb.MachineInfo.DRAINING
            info = pb.MachineInfo(id=machine, mode=mode, unavailability=window.unavailability)
            exported.machines.machines.add(info=info)
            yield None


def _scheduled(master: Master, machines: Iterable[pb.MachineID]) -> Steps[dict[bytes, pb.MachineID]]:
    if not (chosen := (yield from _check_machines(machines))):
        raise InvalidError("List of machines is empty")
    for key, machine in chosen.items():
        if key not in master.windows:
            raise InvalidError(f"Machine {_describe(machine)} is not part of a maintenance schedule")
    return chosen


def _windows_of(schedule: Schedule) -> Steps[dict[bytes, bytes]]:
    windows = {}
    for window in schedule.windows:
        unavailability = window.unavailability.SerializeToString()
        for machine in window.machine_ids:
            windows[_key(machine)] = unavailability
            yield None
    return windows


def _store_schedule(master: Master, schedule: Schedule, windows: dict[bytes, bytes]) -> None:
    master.registry.schedule.put(SCHEDULE, schedule)
    master.windows = windows
    master.store.when_durable(lambda: master.backlog.begin(_apply_windows(master)))


def _apply_windows(master: Master) -> Iterator[None]:
    for agent in list(master.agents.values()):
        if not agent.removed:
            set_window(master, agent)
        yield


def _check_machines(machines: Iterable[pb.MachineID]) -> Steps[dict[bytes, pb.MachineID]]:
    """Validate the machines, and return them by `machine_key`."""
    checked = {}
    for machine in machines:
        if not machine.hostname and not machine.ip:
            raise InvalidError("Both 'hostname' and 'ip' for a machine are empty")
        try:
            IPv4Address(machine.ip or 0)
        except ValueError:
            raise InvalidError(f"Machine {_describe(machine)} does not have a valid IPv4 address") from None
        if _key(machine) in checked:
            raise InvalidError(f"Machine {_describe(machine)} appears more than once")
        checked[_key(machine)] = machine
        yield None
    return checked


def _describe(machine: pb.MachineID) -> str:
    return f"'{machine.hostname}' ({machine.ip})"


def _key(machine: pb.MachineID) -> bytes:
    return machine_key(machine.hostname, machine.ip)
