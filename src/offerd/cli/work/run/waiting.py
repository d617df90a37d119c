"""`offerd run`: saying why tasks wait."""

import asyncio
import contextlib
import re
from typing import NoReturn

from offerd.cli.work.run.output import Console
from offerd.client import Job, Scheduler
from offerd.client.jobs.placement import explain_obstacle
from offerd.model.errors import OfferdError

FIRST_LOOK_SECONDS = 0.3
STALL_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0
# These reasons are about the library's own calls, which the user neither made nor can change.
_NOT_FOR_USERS = ("waiting", "refused", "idle", "has_offers")
_REMEDIES = {
    "gpu_agent": " Only a job with --gpus has that capability.",
    "remote_agent": " Name one: --constraint domain.region=NAME.",
}


async def explain_waits(scheduler: Scheduler, job: Job, console: Console) -> NoReturn:
    """Whenever no task has started for a while, say why, unless that has been said already."""
    said: set[str] = set()
    pause, launched = FIRST_LOOK_SECONDS, 0
    while True:
        await asyncio.sleep(pause)
        stalled, launched = job.waiting and job.launched == launched, job.launched
        if stalled and scheduler.connected:
            with contextlib.suppress(OfferdError):  # The scheduler reports a master that is away.
                reasons = await _reasons(scheduler, job)
                news = [reason for reason in reasons if _without_numbers(reason) not in said]
                if news and job.waiting and job.launched == launched:
                    said.update(map(_without_numbers, news))
                    await console.note(f"Waiting for {job.waiting} of {job.request.count} tasks. {' '.join(news)}")
        pause = min(max(2 * pause, STALL_SECONDS), LONGEST_PAUSE_SECONDS) if stalled else STALL_SECONDS


async def _reasons(scheduler: Scheduler, job: Job) -> list[str]:
    if obstacle := explain_obstacle(job.request, scheduler.role, await scheduler.operator.agent_totals()):
        return [f"{obstacle} The job starts when agents that suit it join."]
    subjects = (await scheduler.operator.why(scheduler.framework_id))["subjects"] if scheduler.on_offerd else []
    reasons = [
        reason["message"] + _REMEDIES.get(reason["code"], "")
        for subject in subjects
        for reason in subject["reasons"]
        if reason["code"] not in _NOT_FOR_USERS
    ]
    return reasons or ["No offer has been large enough yet."]


def _without_numbers(reason: str) -> str:
    return re.sub(r"[\d.]+", "", reason)
