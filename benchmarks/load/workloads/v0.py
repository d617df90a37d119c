"""`churn` with frameworks that speak v0 as Apache's scheduler driver does."""

import asyncio

from load.agents import MessageReceiver, request
from load.cluster import Cluster
from load.frameworks import Framework
from load.workloads.core import TEAMS, run_tasks
from offerd.wire.proto import v0_pb2
from offerd.wire.proto.scheduler_pb2 import Call


class Driver(Framework):
    async def subscribe(self, port: int, security=None) -> None:
        loop = asyncio.get_running_loop()
        self.server = await loop.create_server(lambda: MessageReceiver({self.name: self}), "127.0.0.1", 0)
        self.pid = f"{self.name}@127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        self.calls, _ = await loop.create_connection(asyncio.Protocol, "127.0.0.1", port)
        self.send(v0_pb2.Call(type="SUBSCRIBE", subscribe=self.subscription()))

    def call(self, kind: str, **fields: object) -> None:
        self.send(Call(framework_id={"value": self.id}, type=kind.upper(), **{kind: fields}))

    def send(self, call) -> None:
        self.calls.write(request(self.pid, "mesos.scheduler.Call", call.SerializeToString()))

    def FrameworkRegisteredMessage(self, event) -> None:
        self.id = event.framework_id.value

    def ResourceOffersMessage(self, event) -> None:
        for offer in event.offers:
            self.consider(offer)

    def StatusUpdateMessage(self, event) -> None:
        self.acknowledge(event.update.status)

    def FrameworkErrorMessage(self, event) -> None:
        self.faults.append(f"{self.name}: {event.message}")

    def close(self) -> None:
        self.server.close()
        self.calls.abort()


async def churn_v0(cluster: Cluster, scale: float):
    await cluster.add_agents(int(1000 * scale))
    await cluster.add_frameworks(20, TEAMS, kind=Driver)
    async for figure in run_tasks(cluster, int(20_000 * scale)):
        yield figure
