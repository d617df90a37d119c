"""Churn in task groups. Each group has an executor, which exits after its last task."""

from types import SimpleNamespace

from load.agents import Agent, scalar
from load.cluster import Cluster
from load.frameworks import Framework
from load.workloads.core import TEAMS, run_tasks
from offerd.wire.proto.mesos_pb2 import Resource

EXECUTOR = {"cpus": 0.1, "mem": 32, "disk": 10}


class GroupAgent(Agent):
    def RunTaskGroupMessage(self, launch) -> None:
        executor = SimpleNamespace(
            id=launch.executor.executor_id,
            claims=self.take(launch.executor.resources),
            tasks=len(launch.task_group.tasks),
        )
        for task in launch.task_group.tasks:
            self.RunTaskMessage(SimpleNamespace(framework=launch.framework, task=task, executor=executor))

    def status(self, launch, state: str, **more: object) -> dict:
        status = super().status(launch, state, **more)
        return status | {"executor_id": launch.executor.id} if hasattr(launch, "executor") else status

    def finish(self, task) -> None:
        super().finish(task)
        if (executor := getattr(task.launch, "executor", None)) is None:
            return
        executor.tasks -= 1
        if not executor.tasks:
            self.give_back(executor.claims)
            ids = {"slave_id": self.info.id, "framework_id": task.launch.framework.id, "executor_id": executor.id}
            self.send("ExitedExecutorMessage", status=0, **ids)


class GroupFramework(Framework):
    groups = 0

    def operations(self, offer) -> list[dict]:
        if not self.budget or not EXECUTOR.keys() <= {it.name for it in offer.resources}:
            return []
        for_executor = [Resource(**scalar(name, -amount)) for name, amount in EXECUTOR.items()]
        if not (tasks := self.pack(offer.agent_id.value, [*offer.resources, *for_executor])):
            return []
        self.groups += 1
        executor = {
            "type": "DEFAULT",
            "executor_id": {"value": f"{self.name}.group{self.groups}"},
            "framework_id": {"value": self.id},
            "resources": [scalar(*it) for it in EXECUTOR.items()],
        }
        return [{"type": "LAUNCH_GROUP", "launch_group": {"executor": executor, "task_group": {"tasks": tasks}}}]


async def groups(cluster: Cluster, scale: float):
    def every_exit_is_told(_: int) -> bool:
        return all(it.failures == it.groups for it in cluster.frameworks)

    cluster.pool.kind = GroupAgent
    await cluster.add_agents(int(1000 * scale))
    await cluster.add_frameworks(20, TEAMS, kind=GroupFramework)
    async for figure in run_tasks(cluster, int(8000 * scale), every_exit_is_told):
        yield figure
