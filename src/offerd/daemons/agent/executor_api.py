"""`/api/v1/executor`, through which custom executors talk to their agent."""

from offerd.agent.executors import executor_calls
from offerd.agent.state.agent import Agent
from offerd.daemons.agent.authorizer import admit_executor
from offerd.net.http import ACCEPTED, Answer, Request
from offerd.net.server import calls
from offerd.net.server.event_streams import RecordStream
from offerd.net.turn import Turn
from offerd.wire.proto.executor_pb2 import Call, Event


def serve_executor(turn: Turn, agent: Agent, heartbeat_seconds: float, request: Request) -> Answer:
    call = calls.parse_call(request, Call)
    admit_executor(agent, request.caller, call.framework_id.value, call.executor_id.value)
    executor = executor_calls.caller_of(agent, call)
    if call.type != Call.SUBSCRIBE:
        executor_calls.handle(agent, executor, call)
        return ACCEPTED
    stream = RecordStream(turn, calls.accepted_encoding(request), Event, heartbeat_seconds)
    executor_calls.subscribe(agent, executor, call.subscribe, stream)
    # As in Mesos, an executor is gone when its process is. One that only lost its connection subscribes again.
    return stream.response(on_lost=lambda: None)
