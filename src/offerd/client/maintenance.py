"""The schedule of maintenance, as one record for each machine."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from offerd.client.master_link import MasterLink
from offerd.client.records import Machine, Maintenance


async def read(link: MasterLink) -> list[Maintenance]:
    windows = (await link.call_json("GET_MAINTENANCE_SCHEDULE"))["schedule"].get("windows", ())
    status = (await link.call_json("GET_MAINTENANCE_STATUS"))["status"]
    down = {_key(it) for it in msgspec.convert(status.get("down_machines", []), list[Machine])}
    schedule = []
    for window in windows:
        times = {name: int(it["nanoseconds"]) / 1e9 for name, it in window["unavailability"].items()}
        for machine in msgspec.convert(window["machine_ids"], list[Machine]):
            schedule.append(Maintenance(machine, times["start"], times.get("duration"), _key(machine) in down))
    return schedule


async def write(link: MasterLink, schedule: Iterable[Maintenance]) -> None:
    machines = defaultdict(list)
    for entry in schedule:
        machines[entry.start, entry.seconds].append(entry.machine)
    windows = [{"machine_ids": listed, "unavailability": _unavailability(*when)} for when, listed in machines.items()]
    await link.call_json("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": windows})


def _unavailability(start: float, seconds: float | None) -> dict[str, Any]:
    times = {"start": start, "duration": seconds}
    return {name: {"nanoseconds": round(time * 1e9)} for name, time in times.items() if time is not None}


def _key(machine: Machine) -> tuple[str, str]:
    return machine.hostname.lower(), machine.ip
