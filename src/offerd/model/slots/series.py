"""A series: brief tasks that are launched together on one slot, and run on it one after another.

The slot then does not stand idle while each end travels to the scheduler and the next launch travels back, and the
daemons handle many tasks for each message and commit. Each task but the first names the one before it in `runs_after`.
"""

from offerd.model.resources.algebra import Resources
from offerd.model.slots.fitting import is_interchangeable

MAX_SERIES_TASKS = 64
SERIES_SECONDS = 0.2  # How long a series is meant to take.
START_REPORT_SECONDS = 0.1  # With `may_skip_states`, a task of a series that ends so soon has one update: its last.
TURN_SECONDS = 0.5  # A task whose turn has not come by then is dropped, so that its framework can place it elsewhere.


def can_pass_on(resources: Resources) -> bool:
    """Whether a series may use these resources. Nothing about them may belong to one task, or be taken back."""
    return not resources.members and all(is_interchangeable(it) and it.name != "gpus" for it in resources.scalars)
