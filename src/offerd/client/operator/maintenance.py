"""The schedule of maintenance, as one record for each machine."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from offerd.client.operator.listings import Listings
from offerd.client.records import Machine, Maintenance
from offerd.model.errors import NotFoundError


class MaintenanceCalls(Listings):
    """The part of `Operator` that plans and carries out maintenance."""

    async def maintenance(self) -> list[Maintenance]:
        windows = (await self.call_json("GET_MAINTENANCE_SCHEDULE"))["schedule"].get("windows", ())
        status = (await self.call_json("GET_MAINTENANCE_STATUS"))["status"]
        down = {_key(it) for it in msgspec.convert(status.get("down_machines", []), list[Machine])}
        schedule = []
        for window in windows:
            times = {name: int(it["nanoseconds"]) / 1e9 for name, it in window["unavailability"].items()}
            for machine in msgspec.convert(window["machine_ids"], list[Machine]):
                schedule.append(Maintenance(machine, times["start"], times.get("duration"), _key(machine) in down))
        return schedule

    async def set_maintenance(self, schedule: Iterable[Maintenance]) -> None:
        """Replace the whole schedule."""
        machines = defaultdict(list)
        for entry in schedule:
            machines[entry.start, entry.seconds].append(entry.machine)
        windows = [{"machine_ids": ids, "unavailability": _unavailability(*when)} for when, ids in machines.items()]
        await self.call_json("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": windows})

    async def add_maintenance(self, entries: Iterable[Maintenance], *, force: bool = False) -> None:
        """Set the times of these machines, and keep those of the others. `force` allows a machine with no agent."""
        schedule = {_key(it.machine): it for it in await self.maintenance()}
        given = {_key(it.machine): it for it in entries}
        if not force and (new := given.keys() - schedule.keys()):
            agents = await self.agents()
            known = {_key(Machine(it.hostname, urlsplit(it.url).hostname or "")) for it in agents if it.url}
            if unknown := new - known:
                first = Machine(*min(unknown))
                similar = [Machine(*it) for it in sorted(known) if it[0] == first.hostname or it[1] == first.ip]
                hint = f"Did you mean {similar[0]}?" if similar else "Give its agent's hostname and IP address."
                raise NotFoundError(f"No agent is on {first}. {hint} force=True schedules it regardless.")
        await self.set_maintenance((schedule | given).values())

    async def cancel_maintenance(self, machines: Iterable[Machine]) -> None:
        """Take these machines out of the schedule, and keep the others."""
        schedule = {_key(it.machine): it for it in await self.maintenance()}
        for key in set(map(_key, machines)):
            if not schedule.pop(key, None):
                raise NotFoundError(f"{Machine(*key)} is not in the schedule of maintenance. Nothing was changed.")
        await self.set_maintenance(schedule.values())

    async def start_maintenance(self, machines: Iterable[Machine]) -> None:
        """Shut down the agents on these machines, and keep them out. The machines must be in the schedule."""
        await self._call_in_batches("START_MAINTENANCE", "machines", machines)

    async def stop_maintenance(self, machines: Iterable[Machine]) -> None:
        """Let the agents on these machines join again, and take the machines out of the schedule."""
        await self._call_in_batches("STOP_MAINTENANCE", "machines", machines)


def _unavailability(start: float, seconds: float | None) -> dict[str, Any]:
    times = {"start": start, "duration": seconds}
    return {name: {"nanoseconds": round(time * 1e9)} for name, time in times.items() if time is not None}


def _key(machine: Machine) -> tuple[str, str]:
    return machine.hostname.lower(), machine.ip
