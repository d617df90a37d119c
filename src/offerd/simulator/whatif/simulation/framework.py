"""A simulated framework. It answers an offer in no time, and knows nothing of the allocator's rules."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from offerd.allocator import Offer
from offerd.model.resources.algebra import Quantities
from offerd.simulator.whatif.model import Shape, Workload
from offerd.simulator.whatif.simulation.backlog import Backlog, Line, Waiting, need_of
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints

if TYPE_CHECKING:
    from offerd.simulator.whatif.simulation.engine import Simulation

SHAPES_REMEMBERED = 8


class Framework(ABC):
    def __init__(self, engine: "Simulation", workload: Workload, number: int) -> None:
        self.engine, self.workload, self.allocator = engine, workload, engine.allocator
        self.backlog = Backlog()
        self._possible: list[Shape] = []  # Some of the hardest that could start.
        self.account = self.allocator.add_framework(ids.encode(str(number)), self)
        shapes = {job.shape for job in workload.jobs}
        gpus = workload.gpu_agents or any(name == "gpus" for shape in shapes for name, _ in shape.amounts)
        able = ["MULTI_ROLE", "RESERVATION_REFINEMENT", "REGION_AWARE"]
        able += ["GPU_RESOURCES"] * gpus + ["REVOCABLE_RESOURCES"] * workload.revocable
        info = pb.FrameworkInfo(name=workload.name, user="", roles=[workload.role])
        info.capabilities.extend(pb.FrameworkInfo.Capability(type=it) for it in able)  # type: ignore[arg-type]
        terms = self.allocator.read_subscription(info, [workload.role], self._narrow(info, shapes))
        self.allocator.update_framework(self.account, terms)
        self.allocator.activate_framework(self.account)

    @abstractmethod
    def submit(self, waiting: Waiting) -> None:
        """Call `ask` once all that arrives at this time is in."""

    @abstractmethod
    def ask(self) -> None: ...

    @abstractmethod
    def offered(self, offers: list[Offer]) -> None: ...

    def judge(self, line: Line) -> bool:
        """Whether it could ever start."""
        shape = line.shape
        if not line.judged and not any(is_easier(shape, other) for other in self._possible):
            line.never = self.allocator.why_never(self.account, need_of(shape).message)
            if line.never is None:
                harder = [other for other in self._possible if not is_easier(other, shape)]
                self._possible = [shape, *harder[:SHAPES_REMEMBERED]]
        line.judged = True
        return line.never is None

    def _narrow(self, info: pb.FrameworkInfo, shapes: set[Shape]) -> OfferConstraints | None:
        """Say which offers are of no use to any of its tasks."""
        return None

    def _refill(self) -> None:
        """What can never start must not take the place in the window of what can."""
        backlog = self.backlog
        backlog.refill(2 * self.workload.lookahead)
        while len(backlog.window) >= self.workload.lookahead and (
            hopeless := [line for line in backlog.window if not self.judge(line)]
        ):
            for line in hopeless:
                del backlog.window[line]
            backlog.refill(2 * self.workload.lookahead)


def fits(shape: Shape, quantities: Quantities) -> bool:
    for name, amount in shape.amounts:  # noqa: SIM110  A generator costs more than the whole check.
        if quantities.get(name, 0) < amount:
            return False
    return True


def is_easier(shape: Shape, other: Shape) -> bool:
    """Or the same. It could start wherever the other could."""
    return shape[1:] == other[1:] and fits(shape, dict(other.amounts))
