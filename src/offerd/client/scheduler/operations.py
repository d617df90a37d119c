"""Following a framework's operations on reservations and volumes to their outcomes, also if a call was lost."""

import logging
from collections.abc import Callable, Iterable

from offerd.client.scheduler.events import OperationResult
from offerd.client.scheduler.subscription import Subscription
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call

log = logging.getLogger(__name__)


class OperationTracker:
    def __init__(self, subscription: Subscription, on_result: Callable[[OperationResult], None]) -> None:
        self._subscription, self._on_result = subscription, on_result
        self._pending: dict[str, str] = {}  # Operations without an outcome: the agent's ID, by operation ID.
        self._unconfirmed: set[str] = set()  # Operations that were pending when the connection broke.

    def add(self, operations: Iterable[pb.Offer.Operation], agent_id: str) -> None:
        self._pending |= {it.id.value: agent_id for it in operations if it.HasField("id")}

    def resume(self) -> None:
        self._unconfirmed = set(self._pending)
        self.reconcile()

    def reconcile(self) -> None:
        call = Call(type=Call.RECONCILE_OPERATIONS)
        for it in self._unconfirmed:
            call.reconcile_operations.operations.add(operation_id={"value": it}, agent_id={"value": self._pending[it]})
        if self._unconfirmed:
            self._subscription.send(call)

    def update(self, status: pb.OperationStatus) -> None:
        operation_id = status.operation_id.value
        if status.HasField("uuid"):
            acknowledge = Call.AcknowledgeOperationStatus(
                agent_id=status.agent_id, uuid=status.uuid.value, operation_id=status.operation_id
            )
            call = Call(type=Call.ACKNOWLEDGE_OPERATION_STATUS, acknowledge_operation_status=acknowledge)
            self._subscription.send(call)
        if operation_id in self._unconfirmed and status.state in (pb.OPERATION_PENDING, pb.OPERATION_RECOVERING):
            return
        self._pending.pop(operation_id, None)
        self._unconfirmed.discard(operation_id)
        result = OperationResult(operation_id.partition(".")[0], pb.OperationState.Name(status.state), status.message)
        if not result.succeeded:
            log.warning("%s: %s: %r", result.operation, result.state, result.message)
        self._on_result(result)
