"""Work that may be too long for one slice. It is done at once if it is short."""

from collections.abc import Hashable

from offerd.wire.steps import Job


class Jobs(dict[Hashable, Job]):
    """The jobs that are under way, each under a name."""

    def start(self, name: Hashable, job: Job) -> None:
        """Take the first step now. The job replaces one of the same name."""
        self[name] = job
        self._step(name)

    def step_all(self) -> None:
        for name in list(self):
            self._step(name)

    def _step(self, name: Hashable) -> None:
        if next(self[name], False) is False:
            del self[name]
