"""Saying why tasks wait."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from offerd.client.jobs.placement import explain_obstacle
from offerd.client.jobs.request import Request
from offerd.client.scheduler.scheduler import Scheduler
from offerd.model.errors import OfferdError
from offerd.model.phrases import without_numbers

FIRST_LOOK_SECONDS = 0.3
STALL_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0
_OPENED_BY_OPTIONS = ("gpu_agent", "remote_agent")


async def causes_of_waits(
    scheduler: Scheduler, request: Request, count: Callable[[], tuple[int, int]]
) -> AsyncIterator[str]:
    """Whenever tasks wait and none has started for a while, yield the cause, unless it has been yielded already.

    `count` says how many tasks of this request's size wait, and how many have been launched.
    """
    said: set[str] = set()
    pause = FIRST_LOOK_SECONDS

    def has_stalled() -> bool:
        waiting_now, launched_now = count()
        return bool(waiting and waiting_now and launched_now == launched)

    while True:
        waiting, launched = count()
        await asyncio.sleep(pause)
        if (stalled := has_stalled()) and scheduler.connected:
            with contextlib.suppress(OfferdError):  # The scheduler reports a master that is away.
                cause = await _cause(scheduler, request)
                if without_numbers(cause) not in said and has_stalled():
                    said.add(without_numbers(cause))
                    yield cause
        pause = min(max(2 * pause, STALL_SECONDS), LONGEST_PAUSE_SECONDS) if stalled else STALL_SECONDS


async def _cause(scheduler: Scheduler, request: Request) -> str:
    from offerd.model.listings.jobs import CODES_ABOUT_OFFERS  # Most jobs start without a wait.

    if obstacle := explain_obstacle(request, scheduler.role, await scheduler.operator.agent_totals()):
        return f"{obstacle} Ask for what the agents have, or add some that suit it: the job waits for them."
    if scheduler.is_uploading:
        return "The upload is still being sent to the master."
    subjects = (await scheduler.operator.why(scheduler.framework_id))["subjects"] if scheduler.on_offerd else []
    reasons = [it for subject in subjects for it in subject["reasons"] if it["code"] not in CODES_ABOUT_OFFERS]
    if not reasons:
        return "No offer has been large enough yet."
    first, *others = reasons
    blockers = [it["message"] for it in others if it["code"] == "no_end"]
    closed = [f"{it['message']} {it.get('remedy', '')}" for it in others if it["code"] in _OPENED_BY_OPTIONS]
    return " ".join(filter(None, [first["message"], *blockers, first.get("outlook"), first.get("remedy"), *closed]))
