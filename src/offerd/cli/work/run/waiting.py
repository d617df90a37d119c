"""`offerd run`: saying why tasks wait."""

import asyncio
import contextlib
import re
from typing import NoReturn

from offerd.cli.work.run.output import Console
from offerd.client import Job, Scheduler
from offerd.client.jobs.placement import explain_obstacle
from offerd.model.errors import OfferdError
from offerd.model.listings.jobs import CODES_ABOUT_OFFERS

FIRST_LOOK_SECONDS = 0.3
STALL_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0
_OPENED_BY_OPTIONS = ("gpu_agent", "remote_agent")


async def explain_waits(scheduler: Scheduler, job: Job, console: Console) -> NoReturn:
    """Whenever no task has started for a while, say why, unless that has been said already."""
    said: set[str] = set()
    pause, launched = FIRST_LOOK_SECONDS, 0
    while True:
        await asyncio.sleep(pause)
        stalled, launched = job.waiting and job.launched == launched, job.launched
        if stalled and scheduler.connected:
            with contextlib.suppress(OfferdError):  # The scheduler reports a master that is away.
                cause = await _cause(scheduler, job)
                if _without_numbers(cause) not in said and job.waiting and job.launched == launched:
                    said.add(_without_numbers(cause))
                    await console.note(f"Waiting for {job.waiting} of {job.request.count} tasks. {cause}")
        pause = min(max(2 * pause, STALL_SECONDS), LONGEST_PAUSE_SECONDS) if stalled else STALL_SECONDS


async def _cause(scheduler: Scheduler, job: Job) -> str:
    if obstacle := explain_obstacle(job.request, scheduler.role, await scheduler.operator.agent_totals()):
        return f"{obstacle} Ask for what the agents have, or add some that suit it: the job waits for them."
    subjects = (await scheduler.operator.why(scheduler.framework_id))["subjects"] if scheduler.on_offerd else []
    if not (
        reasons := [it for subject in subjects for it in subject["reasons"] if it["code"] not in CODES_ABOUT_OFFERS]
    ):
        return "No offer has been large enough yet."
    first, *others = reasons
    blockers = [it["message"] for it in others if it["code"] == "no_end"]
    closed = [f"{it['message']} {it.get('remedy', '')}" for it in others if it["code"] in _OPENED_BY_OPTIONS]
    return " ".join(filter(None, [first["message"], *blockers, first.get("outlook"), first.get("remedy"), *closed]))


def _without_numbers(cause: str) -> str:
    return re.sub(r"([\d.,]+[a-zA-Z]?)+|s\b", "", cause)
