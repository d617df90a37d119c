"""Each task runs on a reservation and a volume of its own, which are made before it and undone after it."""

from collections import defaultdict

from load.agents import Agent, scalar
from load.cluster import Cluster
from load.frameworks import Framework
from load.workloads.core import run_tasks
from offerd.wire.proto.mesos_pb2 import Offer, OperationState, Resource

VOLUME_SIZES = range(100, 10_000)
# The state that a reservation must be in for each step, and its state after that.
STEPS = {
    "RESERVE": (None, "reserved"),
    "CREATE": ("reserved", "made"),
    "LAUNCH": ("made", "used"),
    "DESTROY": ("used", "emptied"),
    "UNRESERVE": ("emptied", None),
}


def label_of(resource) -> str:
    return resource.reservations[0].labels.labels[0].value


class VolumeAgent(Agent):
    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.reservations: dict[str, str] = {}
        self.unacknowledged: dict[bytes, bytes] = {}  # The UUID of each operation's status.

    def step(self, name: str, resources) -> None:
        label, (before, after) = label_of(resources[0]), STEPS[name]
        if self.reservations.pop(label, None) != before:
            self.pool.faults.append(f"{self.info.hostname} got {name} out of turn, for {label}")
        if after:
            self.reservations[label] = after

    def RunTaskMessage(self, launch) -> None:
        if launch.task.resources[0].reservations:
            self.step("LAUNCH", launch.task.resources)
        super().RunTaskMessage(launch)

    def ApplyOperationMessage(self, message) -> None:
        info = message.operation_info
        name = Offer.Operation.Type.Name(info.type)
        details = getattr(info, name.lower())
        self.step(name, details.volumes if name in ("CREATE", "DESTROY") else details.resources)
        self.unacknowledged[message.operation_uuid.value] = uuid = self.pool.uuid()
        status = {"state": "OPERATION_FINISHED", "uuid": {"value": uuid}, "agent_id": self.info.id}
        status["operation_id"] = info.id if info.HasField("id") else None
        ids = {"framework_id": message.framework_id, "slave_id": self.info.id, "operation_uuid": message.operation_uuid}
        self.send("UpdateOperationStatusMessage", status=status, latest_status=status, **ids)

    def AcknowledgeOperationStatusMessage(self, message) -> None:
        if self.unacknowledged.pop(message.operation_uuid.value, None) != message.status_uuid.value:
            self.pool.faults.append(f"{self.info.hostname} got an unexpected acknowledgement of an operation")

    def is_clean(self) -> bool:
        return not self.unacknowledged and not self.reservations


class VolumeFramework(Framework):
    """Asks for feedback on its volumes, and not on its reservations."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.needs_port, self.per_offer, self.suppress_when_done, self.undone = False, 1, False, 0

    def operations(self, offer) -> list[dict]:
        free, reserved = [], defaultdict(list)
        for resource in offer.resources:
            (reserved[label_of(resource)] if resource.reservations else free).append(resource)
        operations = [it for label, resources in reserved.items() for it in self.undo(label, resources)]
        self.suppress_when_done = self.undone == self.launched and not self.budget
        has_room = any(it.name == "disk" and it.scalar.value >= VOLUME_SIZES.stop for it in free)
        tasks = self.pack(offer.agent_id.value, free) if has_room else []
        return operations + [it for task in tasks for it in self.provide(task)]

    def provide(self, task: dict) -> list[dict]:
        name = task["name"]
        reservation = {"type": "DYNAMIC", "role": self.role, "labels": {"labels": [{"key": "for", "value": name}]}}
        wanted = [*task["resources"], scalar("disk", self.random.choice(VOLUME_SIZES))]
        *others, disk = reserved = [it | {"reservations": [reservation]} for it in wanted]
        volume = disk | {"disk": {"persistence": {"id": name}, "volume": {"container_path": "data", "mode": "RW"}}}
        return [
            {"type": "RESERVE", "reserve": {"resources": reserved}},
            {"type": "CREATE", "id": {"value": f"create-{name}"}, "create": {"volumes": [volume]}},
            {"type": "LAUNCH", "launch": {"task_infos": [task | {"resources": [*others, volume]}]}},
        ]

    def undo(self, label: str, resources: list) -> list[dict]:
        self.undone += 1
        volumes = [it for it in resources if it.HasField("disk")]
        plain = [
            Resource(name=it.name, type=it.type, scalar=it.scalar, reservations=it.reservations) for it in resources
        ]
        return [
            {"type": "DESTROY", "id": {"value": f"destroy-{label}"}, "destroy": {"volumes": volumes}},
            {"type": "UNRESERVE", "unreserve": {"resources": plain}},
        ]

    def handle(self, kind: str, event) -> None:
        if kind != "UPDATE_OPERATION_STATUS":
            return super().handle(kind, event)
        status = event.update_operation_status.status
        if status.state != OperationState.OPERATION_FINISHED:
            return self.faults.append(f"{status.operation_id.value} failed: {status.message}")
        ids = {"agent_id": status.agent_id, "operation_id": status.operation_id}
        return self.call("acknowledge_operation_status", uuid=status.uuid.value, **ids)


async def volumes(cluster: Cluster, scale: float):
    def all_is_undone(total: int) -> bool:
        undone = sum(it.undone for it in cluster.frameworks)
        return undone == total and all(agent.is_clean() for agent in cluster.pool.agents.values())

    cluster.pool.kind = VolumeAgent
    await cluster.add_agents(int(500 * scale))
    await cluster.add_frameworks(5, [f"store{n}" for n in range(5)], kind=VolumeFramework)
    async for figure in run_tasks(cluster, int(2500 * scale), all_is_undone):
        yield figure
