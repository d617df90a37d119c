"""Chooses how many of a job's tasks to launch on each slot. See `offerd.model.slots.series`."""

from offerd.model.slots.series import MAX_SERIES_TASKS, SERIES_SECONDS

GROWTH = 4  # A series is at most so many times as long as the one that it is judged by.
PAUSE_SECONDS = 1.0  # After a series has been cut short, tasks are launched singly for so long.


class Pace:
    """Learns from each series of one job how many tasks fit into `SERIES_SECONDS`. A single task is a series too."""

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self._length = 1
        self._running = 0  # How many series have not ended.
        self._paused_until = 0.0

    def length(self, waiting: int, slots: int) -> int:
        """For each of so many new slots. Series shrink as the job nears its end, so that its slots finish together."""
        return max(1, min(self._length, waiting // (self._running + slots + 1)))

    def on_launch(self) -> None:
        self._running += 1

    def on_end(self, length: int, launched_at: float, now: float, *, is_whole: bool) -> None:
        self._running -= 1
        if not is_whole:
            self._paused_until = now + PAUSE_SECONDS
        growth = min(GROWTH, SERIES_SECONDS / (now - launched_at)) if now > launched_at else GROWTH
        self._length = min(int(length * growth), MAX_SERIES_TASKS) if now >= self._paused_until else 1
