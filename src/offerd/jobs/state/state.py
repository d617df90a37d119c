"""What jobs, schedules and services share: the world, the history, and each submitter's framework."""

from collections.abc import Container, Iterator, Mapping
from itertools import count
from typing import NamedTuple

from offerd.client.jobs.command import Command
from offerd.client.jobs.image_pins import pin_image
from offerd.client.jobs.job import describe_task
from offerd.client.jobs.placement import Agent, Place
from offerd.client.jobs.request import Request
from offerd.jobs.state.framework import Framework, Works
from offerd.jobs.state.history import History
from offerd.jobs.state.stored import Attempt, StoredFramework, Submitter, Table, claim_format
from offerd.jobs.state.world import World
from offerd.model.errors import UnavailableError
from offerd.wire.proto import mesos_pb2 as pb

MAX_SUBMITTERS = 10_000


class State:
    def __init__(self, world: World, works: Works) -> None:
        claim_format(world.store)
        self.world, self.clock, self.store, self._works = world, world.clock, world.store, works
        self.history = History(world.store)
        self._table = Table(world.store, "frameworks", StoredFramework)
        self.frameworks: dict[int, Framework] = {}
        self._by_submitter: dict[Submitter, Framework] = {}
        for number, stored in sorted((int(key), stored) for key, stored in self._table.load()):
            self._add(number, stored)
        self._numbers = count(max([-1, *self.frameworks, *map(int, self._table.unreadable)]) + 1)
        for task_id, attempt in Table(world.store, "attempts", Attempt).load():
            if framework := self.frameworks.get(attempt.framework):
                framework.attempts[task_id] = attempt

    def check_room(self, submitter: Submitter) -> None:
        if len(self.frameworks) >= MAX_SUBMITTERS and submitter not in self._by_submitter:
            raise UnavailableError(
                f"The jobs and services that are kept belong to {MAX_SUBMITTERS:,} pairs of user and role, which is "
                "the limit. Use a role in which you have work already."
            )

    def framework_of(self, submitter: Submitter) -> Framework:
        if submitter not in self._by_submitter:
            self._table.put(number := next(self._numbers), stored := StoredFramework(submitter))
            self._add(number, stored)
        return self._by_submitter[submitter]

    def forget_frameworks(self, in_use: Container[int]) -> None:
        """Forget the dormant ones that are not `in_use`. The newest stays, so that no restart uses a number again."""
        for number, framework in list(self.frameworks.items())[:-1]:
            if framework.is_dormant and number not in in_use:
                del self.frameworks[number], self._by_submitter[framework.submitter]
                self._table.delete(number)
                framework.close()

    def live_attempts(self) -> Iterator[Attempt]:
        for framework in self.frameworks.values():
            yield from (it for it in framework.attempts.values() if not it.is_lost)

    def _add(self, number: int, stored: StoredFramework) -> None:
        framework = Framework(self.world, self._works, number, stored)
        self.frameworks[number] = self._by_submitter[stored.submitter] = framework


class TaskMaker(NamedTuple):
    """Makes the tasks of one job, or of one version of a service. Nothing is changed until the attempts are saved."""

    state: State
    framework: Framework
    work: str
    name: str
    request: Request
    command: Command
    version: int = 0

    def make(
        self, index: int, place: Place, variables: Mapping[str, str], image_digest: str
    ) -> tuple[Attempt, pb.TaskInfo]:
        prefix = self.name if self.version else f"{self.name}-{self.work}"
        task_id = f"{prefix}.{index}.{self.state.world.new_token(10)}"
        info = describe_task(self.command, self.name, task_id, index, place, variables)
        if limit := self.request.nanoseconds:
            info.max_completion_time.nanoseconds = limit
        if self.command.image:
            pin_image(info, variables, f"{self.framework.info.id.value}-{self.work}-{self.version}", image_digest)
        agent, names = place.offer.agent, (self.request.one_per, self.request.same, self.request.spread)
        attributes = {name: agent.attributes[name] for name in names if name and name in agent.attributes}
        attempt = Attempt(
            task_id,
            self.framework.number,
            self.work,
            index,
            Agent(agent.id, agent.hostname, attributes, agent.url),
            self.state.clock.time(),
            version=self.version,
            has_health_check=self.command.health_check is not None,
        )
        return attempt, info
