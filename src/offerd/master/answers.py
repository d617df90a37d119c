"""A framework's answer to offers: DECLINE, or ACCEPT with operations that are applied in order."""

from offerd.allocator import Offer
from offerd.master.launches import Launcher, fail_tasks
from offerd.master.offers import forget_offer
from offerd.master.operations import accept_operation, refuse_operation
from offerd.master.records import Framework
from offerd.master.state import Master
from offerd.model.errors import InvalidError
from offerd.wire import codec, ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

Operation = pb.Offer.Operation

MAX_OPERATIONS = 10_000


def decline(master: Master, framework: Framework, call: views.SchedulerCall.Decline) -> None:
    seconds = call.filters.refuse_seconds
    for offer_id in call.offer_ids[:]:
        if offer := _take_offer(master, framework, offer_id):
            framework.offer_counts["declined"] += 1
            master.allocator.decline(offer, seconds)


def accept(master: Master, framework: Framework, call: views.SchedulerCall.Accept) -> None:
    if len(call.operations) > MAX_OPERATIONS:
        raise InvalidError(f"An ACCEPT may have at most {MAX_OPERATIONS} operations; a LAUNCH may hold many tasks")
    try:
        offers = _usable_offers(master, framework, call.offer_ids[:])
    except InvalidError as error:
        _refuse_all(master, framework, call, str(error))
        return
    for offer in offers:
        forget_offer(master, offer)
    framework.offer_counts["accepted"] += len(offers)
    agent, role = offers[0].agent.owner, offers[0].role
    acceptance = master.allocator.accept(offers)
    launcher = Launcher(master, framework, agent, role, acceptance)
    try:
        for operation in call.operations:
            framework.operation_counts[operation.type] += 1
            if operation.type == Operation.LAUNCH:
                launcher.launch(operation)
            elif operation.type == Operation.LAUNCH_GROUP:
                launcher.launch_group(operation)
            else:
                accept_operation(master, framework, agent, role, acceptance, _in_full(operation))
    finally:
        acceptance.finish(call.filters.refuse_seconds)


def _take_offer(master: Master, framework: Framework, offer_id: bytes) -> Offer | None:
    offer = master.offers.get(offer_id)
    if offer is None or offer.client.framework is not framework.account:
        return None
    forget_offer(master, offer)
    return offer


def _usable_offers(master: Master, framework: Framework, offer_ids: list[bytes]) -> list[Offer]:
    if not offer_ids:
        raise InvalidError("No offers specified")
    if len(set(offer_ids)) < len(offer_ids):
        raise InvalidError("Duplicate offer in offer list")
    offers: list[Offer] = []
    for offer_id in offer_ids:
        offer = master.offers.get(offer_id)
        if offer is None:
            raise InvalidError(f"Offer {ids.text(offer_id)} is no longer valid: it was answered or rescinded")
        if offer.framework is not framework.account:
            raise InvalidError(f"Offer {ids.text(offer_id)} was made to another framework")
        if offers and offer.role != offers[0].role:
            raise InvalidError("Aggregated offers must be allocated to the same role")
        if offers and offer.agent is not offers[0].agent:
            raise InvalidError("Aggregated offers must belong to one single agent")
        offers.append(offer)
    return offers


def _refuse_all(master: Master, framework: Framework, call: views.SchedulerCall.Accept, cause: str) -> None:
    for offer_id in call.offer_ids[:]:
        if offer := _take_offer(master, framework, offer_id):
            master.allocator.discard(offer)
    for operation in call.operations:
        if operation.type in (Operation.LAUNCH, Operation.LAUNCH_GROUP):
            is_group = operation.type == Operation.LAUNCH_GROUP
            tasks = operation.launch_group.task_group.tasks if is_group else operation.launch.task_infos
            message = f"Task launched with invalid offers: {cause}"
            fail_tasks(master, framework, tasks, pb.TaskStatus.REASON_INVALID_OFFERS, message, pb.TASK_DROPPED)
        else:
            refuse_operation(framework, _in_full(operation), f"Operation attempted with invalid offers: {cause}")


def _in_full(operation: views.Offer.Operation) -> pb.Offer.Operation:
    """Without the details of any other type of operation, which count for nothing."""
    full = Operation.FromString(operation.SerializeToString())
    for field, _ in full.ListFields():
        if field.name not in ("type", "id", Operation.Type.Name(full.type).lower()):
            full.ClearField(field.name)  # type: ignore[arg-type]
    return codec.mend_text(full)
