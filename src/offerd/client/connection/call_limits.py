"""Keeping a scheduler's calls within the master's limits, by splitting those that can be split."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message

from offerd.model.errors import InvalidError
from offerd.wire.counting import FEW_BYTES, MAX_CALL_FIELDS, MAX_OPERATIONS, require_few_fields
from offerd.wire.errors import WireError
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.sizes import MAX_TASK_CALL_BYTES

M = TypeVar("M", bound=Message)
Operation = pb.Offer.Operation

# A call of `FEW_BYTES` is too small to exceed the limit on fields. The margin leaves room for the call's IDs.
PART_BYTES = FEW_BYTES - 50_000
_FRAMING_BYTES = 16  # The most that tags and lengths add to an item of a list.


def bodies_of(call: Call) -> list[bytes]:
    """The encoded call or, if it is too large, calls that do the same when each is answered before the next."""
    body = call.SerializeToString()
    return [part.SerializeToString() for part in _parts(call)] if _excess(call, body) else [body]


def check_call(call: Call, subject: str) -> None:
    """Raise if the call is over the master's limits however it is split."""
    if _excess(call, call.SerializeToString()):
        for part in _parts(call):
            if excess := _excess(part, part.SerializeToString()):
                raise InvalidError(f"{subject} has {excess}, which no master takes. Put large data in a file to fetch.")


def check_operation(operation: Operation, subject: str) -> None:
    if operation.ByteSize() > PART_BYTES:
        check_call(Call(type=Call.ACCEPT, accept=Call.Accept(operations=[operation])), subject)


def check_task(task: pb.TaskInfo) -> None:
    if task.ByteSize() > PART_BYTES:
        check_operation(_launch([task]), f"Task {task.task_id.value}")


def _excess(call: Call, body: bytes) -> str | None:
    if len(body) > MAX_TASK_CALL_BYTES:
        return f"{len(body):,} bytes, over the limit of {MAX_TASK_CALL_BYTES:,}"
    if len(call.accept.operations) > MAX_OPERATIONS:
        return f"over {MAX_OPERATIONS:,} operations"
    try:
        require_few_fields(Call, body)
    except WireError:
        return f"over {MAX_CALL_FIELDS:,} fields"
    return None


def _parts(call: Call) -> Iterator[Call]:
    framework_id = call.framework_id if call.HasField("framework_id") else None

    def part(**payload: Message) -> Call:
        return Call(type=call.type, framework_id=framework_id, **payload)  # type: ignore[arg-type]

    match call.type:
        case Call.ACCEPT:
            offer_ids, batches = call.accept.offer_ids[:], list(_batches(_small_operations(call.accept.operations)))
            for operations in batches[:-1]:
                yield part(accept=Call.Accept(offer_ids=offer_ids, operations=operations, keep_rest=True))
                offer_ids = offer_ids[:1]
            last = Call.Accept(offer_ids=offer_ids, operations=batches[-1], filters=call.accept.filters)
            last.keep_rest = call.accept.keep_rest
            yield part(accept=last)
        case Call.DECLINE:
            for offer_ids in _batches(call.decline.offer_ids):
                yield part(decline=Call.Decline(offer_ids=offer_ids, filters=call.decline.filters))
        case Call.RECONCILE:
            for tasks in _batches(call.reconcile.tasks):
                yield part(reconcile=Call.Reconcile(tasks=tasks))
        case Call.RECONCILE_OPERATIONS:
            for named in _batches(call.reconcile_operations.operations):
                yield part(reconcile_operations=Call.ReconcileOperations(operations=named))
        case _:
            yield call


def _small_operations(operations: Iterable[Operation]) -> Iterator[Operation]:
    for operation in operations:
        if operation.type == Operation.LAUNCH and not operation.HasField("id"):
            yield from map(_launch, _batches(operation.launch.task_infos))
        else:
            yield operation


def _launch(tasks: list[pb.TaskInfo]) -> Operation:
    return Operation(type=Operation.LAUNCH, launch=Operation.Launch(task_infos=tasks))


def _batches(items: Iterable[M]) -> Iterator[list[M]]:
    """Split the items into at least one batch. An item that is larger than `PART_BYTES` is alone in its batch."""
    batch: list[M] = []
    total = 0
    for item in items:
        size = item.ByteSize() + _FRAMING_BYTES
        if batch and (total + size > PART_BYTES or len(batch) == MAX_OPERATIONS):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    yield batch
