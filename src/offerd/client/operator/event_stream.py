"""Following the master's SUBSCRIBE stream, through breaks, as the records of `offerd.client.cluster_events`."""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing

from offerd.client import cluster_events as events
from offerd.client.connection.http import PROTOBUF
from offerd.client.connection.master import MasterConnection
from offerd.client.operator.state_records import StateRecords
from offerd.model.errors import NotFoundError, UnavailableError
from offerd.model.listings.from_messages import status_record
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import recordio
from offerd.wire.proto.master_pb2 import Call, Event
from offerd.wire.text import mend_text

RETRY_SECONDS = 0.5


async def follow(master: MasterConnection, patience: float) -> AsyncGenerator[events.ClusterEvent]:
    clock, deadline = asyncio.get_running_loop().time, 0.0  # The first connection is not retried.
    while True:
        records = None
        try:
            async with aclosing(_messages(master)) as messages:
                async for event in messages:
                    if event.type == Event.SUBSCRIBED:
                        records = StateRecords(event.subscribed.get_state, master.login.scheme)
                    if records and (record := _record(event, records)):
                        yield record
        except (UnavailableError, NotFoundError):  # Mesos listens before it has its routes.
            deadline = clock() + patience if records else deadline
            if clock() >= deadline:
                raise
        await asyncio.sleep(RETRY_SECONDS * random.uniform(0.5, 1))


async def _messages(master: MasterConnection) -> AsyncGenerator[Event]:
    """The raw events. The master sends a heartbeat every 15 seconds, so the read timeout notices a lost master."""
    url, call = await master.leader.url(), Call(type=Call.SUBSCRIBE).SerializeToString()
    async with master.http.open(url / "api/v1", call, PROTOBUF) as response:
        decoder = recordio.Decoder()
        async for data in response.chunks():
            for event in map(Event.FromString, decoder.feed(data)):
                yield mend_text(event)
    raise UnavailableError(f"The master at {url.authority} closed the connection.")


def _record(event: Event, records: StateRecords) -> events.ClusterEvent | None:
    match event.type:
        case Event.SUBSCRIBED:
            return events.Subscribed([*records.agents.values()], [*records.frameworks.values()], records.take_tasks())
        case Event.TASK_ADDED:
            return events.TaskAdded(records.task(event.task_added.task))
        case Event.TASK_UPDATED:
            update = event.task_updated
            state, status = TASK_STATE_NAMES[update.state], status_record(update.status)
            return events.TaskUpdated(update.framework_id.value, update.status.task_id.value, state, status)
        case Event.AGENT_ADDED:
            return events.AgentAdded(records.add_agent(event.agent_added.agent))
        case Event.AGENT_REMOVED:
            records.remove_agent(agent_id := event.agent_removed.agent_id.value)
            return events.AgentRemoved(agent_id)
        case Event.FRAMEWORK_ADDED:
            return events.FrameworkAdded(records.add_framework(event.framework_added.framework))
        case Event.FRAMEWORK_UPDATED:
            return events.FrameworkUpdated(records.add_framework(event.framework_updated.framework))
        case Event.FRAMEWORK_REMOVED:
            records.frameworks.pop(framework_id := event.framework_removed.framework_info.id.value, None)
            return events.FrameworkRemoved(framework_id)
    return None
