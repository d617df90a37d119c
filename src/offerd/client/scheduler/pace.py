"""Chooses how many of a job's tasks to launch on each slot. See `offerd.model.slots.series`."""

from offerd.model.slots.series import MAX_SERIES_TASKS, SERIES_SECONDS

GROWTH = 4  # A series has at most so many tasks for each one that it is judged by.
REMEMBERED_TASKS = 256
PAUSE_SECONDS = 1.0  # After a series has been cut short, tasks are launched singly for so long.


class Pace:
    """Learns how many tasks of one job fit into `SERIES_SECONDS`. A single task is a series too.

    It goes by the times that agents report. Those leave out the way to the agent, which is what a series saves.
    """

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.running = 0  # How many series have not ended.
        self._mean_seconds, self._seen = 0.0, 0
        self._paused_until = 0.0

    def length(self, waiting: int, slots: int, now: float) -> int:
        """For each of so many new slots. Series shrink as the job nears its end, so that its slots finish together."""
        if not self._seen or now < self._paused_until:
            return 1
        fitting, share = int(SERIES_SECONDS / self._mean_seconds), waiting // (self.running + slots + 1)
        return max(1, min(fitting, share, GROWTH * self._seen, MAX_SERIES_TASKS))

    def on_task_ran(self, seconds: float) -> None:
        self._seen = min(self._seen + 1, REMEMBERED_TASKS)
        self._mean_seconds += (seconds - self._mean_seconds) / self._seen

    def on_cut_short(self, now: float) -> None:
        self._mean_seconds, self._seen, self._paused_until = 0.0, 0, now + PAUSE_SECONDS
