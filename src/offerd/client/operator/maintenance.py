"""The schedule of maintenance, as one record for each machine."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from offerd.client.operator.listings import Listings
from offerd.client.operator.records import Machine, Maintenance
from offerd.model.errors import NotFoundError


async def read(master: Listings) -> list[Maintenance]:
    windows = (await master.call_json("GET_MAINTENANCE_SCHEDULE"))["schedule"].get("windows", ())
    status = (await master.call_json("GET_MAINTENANCE_STATUS"))["status"]
    down = {_key(it) for it in msgspec.convert(status.get("down_machines", []), list[Machine])}
    schedule = []
    for window in windows:
        times = {name: int(it["nanoseconds"]) / 1e9 for name, it in window["unavailability"].items()}
        for machine in msgspec.convert(window["machine_ids"], list[Machine]):
            schedule.append(Maintenance(machine, times["start"], times.get("duration"), _key(machine) in down))
    return schedule


async def write(master: Listings, schedule: Iterable[Maintenance]) -> None:
    machines = defaultdict(list)
    for entry in schedule:
        machines[entry.start, entry.seconds].append(entry.machine)
    windows = [{"machine_ids": listed, "unavailability": _unavailability(*when)} for when, listed in machines.items()]
    await master.call_json("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": windows})


async def add(master: Listings, entries: Iterable[Maintenance], force: bool) -> None:
    schedule = {_key(it.machine): it for it in await read(master)}
    given = {_key(it.machine): it for it in entries}
    if not force and (new := given.keys() - schedule.keys()):
        agents = await master.agents()
        known = {_key(Machine(it.hostname, urlsplit(it.url).hostname or "")) for it in agents if it.url}
        if unknown := new - known:
            hostname, ip = min(unknown)
            similar = [Machine(*it) for it in sorted(known) if it[0] == hostname or it[1] == ip]
            hint = f"Did you mean {similar[0]}?" if similar else "Give its agent's hostname and IP address."
            raise NotFoundError(f"No agent is on {Machine(hostname, ip)}. {hint} force=True schedules it regardless.")
    await write(master, (schedule | given).values())


async def cancel(master: Listings, machines: Iterable[Machine]) -> None:
    schedule = {_key(it.machine): it for it in await read(master)}
    for key in set(map(_key, machines)):
        if not schedule.pop(key, None):
            raise NotFoundError(f"{Machine(*key)} is not in the schedule of maintenance. Nothing was changed.")
    await write(master, schedule.values())


def _unavailability(start: float, seconds: float | None) -> dict[str, Any]:
    times = {"start": start, "duration": seconds}
    return {name: {"nanoseconds": round(time * 1e9)} for name, time in times.items() if time is not None}


def _key(machine: Machine) -> tuple[str, str]:
    return machine.hostname.lower(), machine.ip
