"""The master's stream of events, as records."""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeAlias

from msgspec import Struct

from offerd.client.connection.http import PROTOBUF
from offerd.client.connection.master import MasterLink
from offerd.client.operator.state_records import StateRecords
from offerd.model.errors import NotFoundError, UnavailableError
from offerd.model.listings.from_messages import status_record
from offerd.model.listings.records import AgentDetail, FrameworkDetail, StatusRecord, TaskDetail
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import codec, recordio
from offerd.wire.proto.master_pb2 import Call, Event

RETRY_SECONDS = 0.5


class Subscribed(Struct, frozen=True):
    """The whole state. It comes first, and again after a break, when it replaces all that was known."""

    agents: list[AgentDetail]
    frameworks: list[FrameworkDetail]
    tasks: list[TaskDetail]


class TaskAdded(Struct, frozen=True):
    task: TaskDetail


class TaskUpdated(Struct, frozen=True):
    framework_id: str
    task_id: str
    state: str  # The latest, which may be ahead of `status`.
    status: StatusRecord


class AgentAdded(Struct, frozen=True):
    agent: AgentDetail


class AgentRemoved(Struct, frozen=True):
    agent_id: str


class FrameworkAdded(Struct, frozen=True):
    framework: FrameworkDetail


class FrameworkUpdated(Struct, frozen=True):
    """The event does not count its tasks."""

    framework: FrameworkDetail


class FrameworkRemoved(Struct, frozen=True):
    framework_id: str


ClusterEvent: TypeAlias = (
    Subscribed
    | TaskAdded
    | TaskUpdated
    | AgentAdded
    | AgentRemoved
    | FrameworkAdded
    | FrameworkUpdated
    | FrameworkRemoved
)


async def follow(link: MasterLink, patience: float) -> AsyncGenerator[ClusterEvent]:
    clock, deadline = asyncio.get_running_loop().time, 0.0  # A master that is not there at first is an error at once.
    while True:
        records = None
        try:
            async with aclosing(_messages(link)) as messages:
                async for event in messages:
                    if event.type == Event.SUBSCRIBED:
                        records = StateRecords(event.subscribed.get_state, link.login.scheme)
                    if records and (record := _record(event, records)):
                        yield record
        except (UnavailableError, NotFoundError):  # Mesos listens before it has its routes.
            deadline = clock() + patience if records else deadline
            if clock() >= deadline:
                raise
        await asyncio.sleep(RETRY_SECONDS * random.uniform(0.5, 1))


async def _messages(link: MasterLink) -> AsyncGenerator[Event]:
    """A master sends a heartbeat every 15 seconds, so the usual wait for an answer also notices one that is lost."""
    url, call = await link.leader.url(), Call(type=Call.SUBSCRIBE).SerializeToString()
    async with link.http.open(url / "api/v1", call, PROTOBUF) as response:
        decoder = recordio.Decoder()
        async for data in response.chunks():
            for event in map(Event.FromString, decoder.feed(data)):
                yield codec.mend_text(event)
    raise UnavailableError(f"The master at {url.authority} closed the connection.")


def _record(event: Event, records: StateRecords) -> ClusterEvent | None:
    match event.type:
        case Event.SUBSCRIBED:
            return Subscribed(list(records.agents.values()), list(records.frameworks.values()), records.take_tasks())
        case Event.TASK_ADDED:
            return TaskAdded(records.task(event.task_added.task))
        case Event.TASK_UPDATED:
            update = event.task_updated
            state, status = TASK_STATE_NAMES[update.state], status_record(update.status)
            return TaskUpdated(update.framework_id.value, update.status.task_id.value, state, status)
        case Event.AGENT_ADDED:
            return AgentAdded(records.add_agent(event.agent_added.agent))
        case Event.AGENT_REMOVED:
            records.remove_agent(agent_id := event.agent_removed.agent_id.value)
            return AgentRemoved(agent_id)
        case Event.FRAMEWORK_ADDED:
            return FrameworkAdded(records.add_framework(event.framework_added.framework))
        case Event.FRAMEWORK_UPDATED:
            return FrameworkUpdated(records.add_framework(event.framework_updated.framework))
        case Event.FRAMEWORK_REMOVED:
            records.frameworks.pop(framework_id := event.framework_removed.framework_info.id.value, None)
            return FrameworkRemoved(framework_id)
    return None
