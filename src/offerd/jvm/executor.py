"""The child of a `MesosExecutorDriver`: an executor's subscription to its agent, as Apache's driver presents it."""

import asyncio
import contextlib
import logging

from offerd.client.executor import AgentConnection
from offerd.client.racing import race
from offerd.jvm.channel import Channel
from offerd.model.errors import NotFoundError, UnavailableError
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Event

log = logging.getLogger(__name__)

LEAVE_SECONDS = 5.0  # How long a driver that stops waits for the agent to take its updates.


async def serve(channel: Channel) -> None:
    driver = _Driver(channel)
    channel.send("started")
    await race(driver.take_calls(), driver.stay_subscribed())


class _Driver:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._agent = AgentConnection(self._receive)
        self._has_registered = self._is_shutting_down = False
        self._agent_is_gone = asyncio.Event()

    async def take_calls(self) -> None:
        async for call in self._channel:
            match call.name:
                case "sendStatusUpdate":
                    self._agent.update(call.message(pb.TaskStatus))
                case "sendFrameworkMessage":
                    self._agent.send(call.data())
                case "flush":
                    await self._flush()
                    self._channel.send("flushed")
                case "stop":
                    break
        await self._flush()

    async def _flush(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LEAVE_SECONDS):
                await race(self._agent.drain(), self._agent_is_gone.wait())

    async def stay_subscribed(self) -> None:
        """Apache's driver never calls `disconnected`. It waits for a restarted agent, and otherwise shuts down."""
        try:
            await self._agent.run()
        except (UnavailableError, NotFoundError) as error:
            log.warning("Shutting down. %s", error)
        self._agent_is_gone.set()
        self._shut_down()
        await asyncio.Future()

    def _receive(self, event: Event) -> None:
        if self._is_shutting_down:
            return
        send = self._channel.send
        match event.type:
            case Event.SUBSCRIBED if self._has_registered:
                send("reregistered", event.subscribed.agent_info)
            case Event.SUBSCRIBED:
                self._has_registered, subscribed = True, event.subscribed
                send("registered", subscribed.executor_info, subscribed.framework_info, subscribed.agent_info)
            case Event.LAUNCH | Event.LAUNCH_GROUP:
                for task in event.launch_group.task_group.tasks or [event.launch.task]:
                    self._agent.received(task)
                    send("launchTask", task)
            case Event.KILL:
                send("killTask", event.kill.task_id)
            case Event.MESSAGE:
                send("frameworkMessage", event.message.data)
            case Event.SHUTDOWN:
                self._shut_down()

    def _shut_down(self) -> None:
        if not self._is_shutting_down:
            self._is_shutting_down = True
            self._channel.send("shutdown", min(round(self._agent.grace_period * 1000), 2**31 - 1))
