"""The tasks that a simulated framework launches on an offer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from offerd.model.resources.algebra import NOTHING, Amount, Resources
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import MEM, PORTS, Kind
from offerd.model.resources.ranges import Ranges
from offerd.model.resources.text_forms import parse_resources
from offerd.simulator.faults.actors.executor import EXECUTOR_COMMAND, EXECUTOR_RESOURCES
from offerd.simulator.faults.checks.oracle import TrackedTask
from offerd.simulator.faults.environment import FOREVER, Environment
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import AttributeConstraint

Operation = pb.Offer.Operation

PROBE_SECONDS = 0.1
_DURATIONS = (0.01, 1.0, 4.0, 10.0, FOREVER)
_SERIES_DURATIONS = (0.01, 0.01, 0.1, 4.0)
_SERIES_RESOURCES = parse_resources("cpus:2")  # Two at once do not fit on a machine, so an overlap shows.
_MEMORY = Resources({MEM: 32_000})
_GROUP_RESOURCES = EXECUTOR_RESOURCES + parse_resources("disk:8")
_SLOT = to_messages(parse_resources("cpus:2;mem:64"))
_ONE_PORT = [Resources.of([(PORTS, Ranges.of([(port, port + 1)]))]) for port in range(1, 9)]


def gang_request(env: Environment) -> pb.Request:
    distinct = AttributeConstraint.Selector(pseudoattribute_type=AttributeConstraint.Selector.HOSTNAME)
    return pb.Request(name="gang", resources=_SLOT, count=2, together=env.chance(0.8), distinct=distinct)


@dataclass
class OfferUse:
    """Collects the operations of one ACCEPT, and tracks what is left of the offer."""

    env: Environment
    framework: pb.FrameworkInfo
    offer: pb.Offer
    left: Resources
    new_name: Callable[[], str]
    operations: list[Operation] = field(default_factory=list)
    task_ids: list[str] = field(default_factory=list)

    def launch_probe(self) -> bool:
        if fits := _MEMORY in self.left:
            self._launch(self._task_info(_MEMORY, PROBE_SECONDS, None))
        return fits

    def launch_something(self) -> None:
        """Launch a series, a command, a task for a custom executor, or a group. Executor IDs are reused."""
        style, name = self.env.random.random(), self.framework.name
        if style < 0.15 and _SERIES_RESOURCES in self.left:
            self._launch_series()
        elif style < 0.5 or _GROUP_RESOURCES not in self.left:
            self._launch(self._task(may_borrow=True))
        elif style < 0.85:
            command = pb.CommandInfo(value=EXECUTOR_COMMAND)
            self._launch(self._task(self._executor(f"{name}.e", EXECUTOR_RESOURCES, command=command)))
        else:
            default = pb.ExecutorInfo.DEFAULT
            executor = self._executor(f"{name}.g", _GROUP_RESOURCES, type=default, framework_id=self.framework.id)
            if tasks := [task for task in (self._task(), self._task()) if task]:
                group = Operation.LaunchGroup(executor=executor, task_group=pb.TaskGroupInfo(tasks=tasks))
                self.operations.append(Operation(type=Operation.LAUNCH_GROUP, launch_group=group))

    def _launch_series(self) -> None:
        tasks: list[pb.TaskInfo] = []
        for seconds in self.env.random.choices(_SERIES_DURATIONS, k=3):
            self.left += _SERIES_RESOURCES if tasks else NOTHING  # They share one slot.
            tasks.append(self._task_info(_SERIES_RESOURCES, seconds, None))
        for earlier, task in pairwise(tasks):
            task.runs_after.value = earlier.task_id.value
        self.operations.append(Operation(type=Operation.LAUNCH, launch=Operation.Launch(task_infos=tasks)))

    def _executor(self, name: str, resources: Resources, **more: Any) -> pb.ExecutorInfo:
        self.left -= resources
        return pb.ExecutorInfo(executor_id=pb.ExecutorID(value=name), resources=to_messages(resources), **more)

    def _launch(self, task: pb.TaskInfo | None) -> None:
        if task:
            self.operations.append(Operation(type=Operation.LAUNCH, launch=Operation.Launch(task_infos=[task])))

    def _task(self, executor: pb.ExecutorInfo | None = None, *, may_borrow: bool = False) -> pb.TaskInfo | None:
        """Every task takes the GPU and the first free port, so that a resource allocated twice shows at once."""
        random, kinds = self.env.random, sorted(self.left.scalars, key=lambda kind: kind.order)
        cpus = [kind for kind in kinds if kind.name == "cpus" and (may_borrow or not kind.revocable)]
        if not cpus:
            return None
        kind = random.choice(cpus)
        parts: list[tuple[Kind, Amount]] = [(kind, min(self.left.scalars[kind], random.choice([500, 1000, 2000])))]
        parts += [(kind, kind.unit) for kind in kinds if kind.volume_id][:1]
        parts += [(kind, 1000) for kind in kinds if kind.name == "gpus" and not kind.revocable]
        parts += next((port.items() for port in _ONE_PORT if port in self.left), [])
        return self._task_info(Resources.of(parts), random.choice(_DURATIONS), executor)

    def _task_info(self, resources: Resources, seconds: float, executor: pb.ExecutorInfo | None) -> pb.TaskInfo:
        name, framework = self.new_name(), self.framework
        tracked = TrackedTask(name, framework.id.value, framework.checkpoint, self.offer.hostname, resources, seconds)
        self.env.oracle.tasks[name] = tracked
        self.left -= resources
        self.task_ids.append(name)
        return pb.TaskInfo(
            name=name,
            task_id=pb.TaskID(value=name),
            agent_id=self.offer.agent_id,
            resources=to_messages(resources),
            executor=executor,
            command=None if executor else pb.CommandInfo(value=name),
            may_skip_states=self.env.chance(0.5),
        )
