"""A framework's answer to offers: DECLINE, or ACCEPT with operations that are applied in order."""

from collections.abc import Iterator
from functools import partial
from itertools import repeat

from offerd.allocator import Acceptance, Offer
from offerd.master.offers.launches import Launcher, fail_tasks
from offerd.master.offers.sending import forget_offer
from offerd.master.operations.applying import accept_operation, refuse_operation, send_checkpoint
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework
from offerd.master.validation.operations import InvalidOffersError
from offerd.model.errors import InvalidError
from offerd.wire import ids
from offerd.wire.counting import MAX_OPERATIONS
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.steps import PAUSE, Job, Steps
from offerd.wire.text import mend_in_steps

Operation = pb.Offer.Operation

_LAUNCH, _LAUNCH_GROUP = _LAUNCHES = Operation.LAUNCH, Operation.LAUNCH_GROUP

MAX_UNSENT_BYTES = 32 << 20
FEW_BYTES = 64 << 10  # An ACCEPT that sends its agent no more than this never waits for the link.
WAIT_SECONDS, MAX_WAITS = 0.05, 600  # One ACCEPT waits for the link at most so many times.
FEW_OFFERS = 16  # A DECLINE of up to this many offers takes one step.


def decline(master: Master, framework: Framework, call: views.SchedulerCall.Decline) -> Job | None:
    seconds, offer_ids = call.filters.refuse_seconds, call.offer_ids[:]
    if len(offer_ids) > FEW_OFFERS:
        return map(partial(_decline, master, framework, seconds=seconds), offer_ids)
    for offer_id in offer_ids:
        _decline(master, framework, offer_id, seconds)
    return None


def _decline(master: Master, framework: Framework, offer_id: bytes, seconds: float) -> None:
    if offer := _take_offer(master, framework, offer_id):
        framework.offer_counts["declined"] += 1
        master.allocator.decline(offer, seconds)


def accept(master: Master, framework: Framework, call: views.SchedulerCall.Accept) -> Job:
    if len(call.operations) > MAX_OPERATIONS:
        raise InvalidError(f"An ACCEPT may have at most {MAX_OPERATIONS} operations; a LAUNCH may hold many tasks")
    try:
        offers = _usable_offers(master, framework, call.offer_ids[:])
    except InvalidError as error:
        yield from _refuse_all(master, framework, call, str(error))
        return
    for offer in offers:
        forget_offer(master, offer)
    framework.offer_counts["accepted"] += len(offers)
    agent, acceptance = offers[0].agent.owner, master.allocator.accept(offers)
    launcher = Launcher(master, framework, agent, acceptance.client.role.name, acceptance)
    steps, stream, returned_at = _operate(launcher, call), framework.stream, agent.reregistered_at
    unsent, waits = master.mailer.backlog(agent.pid), repeat(WAIT_SECONDS, MAX_WAITS)
    while master.backlog.take_slice(steps):
        master.allocator.pause(acceptance)
        yield PAUSE
        yield from _wait_for_agent(master, agent, waits)
        # Cancel the rest if the scheduler failed over or the agent re-registered, since neither knows of it.
        same_framework = not framework.removed and framework.stream in (stream, None)
        same_agent = agent.connected and not agent.removed and agent.reregistered_at == returned_at
        if not master.allocator.resume(acceptance, is_wanted=same_framework and same_agent):
            launcher.is_cancelled = True
            yield from steps
            return
    _finish(master, call, acceptance)
    if master.mailer.backlog(agent.pid) > unsent + FEW_BYTES:
        yield from _wait_for_agent(master, agent, waits)


def _wait_for_agent(master: Master, agent: Agent, waits: Iterator[float]) -> Job:
    """Wait while the link to the agent is backed up. One framework must not overflow it, which would close it."""
    while master.mailer.backlog(agent.pid) > MAX_UNSENT_BYTES and (seconds := next(waits, None)):
        yield seconds


def _operate(launcher: Launcher, call: views.SchedulerCall.Accept) -> Job:
    for operation in call.operations[:]:
        launcher.framework.operation_counts[kind := operation.type] += 1
        if kind not in _LAUNCHES:
            yield from accept_operation(launcher, (yield from _in_full(operation)))
            continue
        if launcher.owes_checkpoint:
            send_checkpoint(launcher)
        yield from launcher.launch(operation) if kind == _LAUNCH else launcher.launch_group(operation)
    if launcher.owes_checkpoint:
        send_checkpoint(launcher)


def _finish(master: Master, call: views.SchedulerCall.Accept, acceptance: Acceptance) -> None:
    if not call.keep_rest:
        acceptance.finish(call.filters.refuse_seconds)
    elif rest := acceptance.keep_rest():
        rest.owner = call.offer_ids[0]
        master.offers[rest.owner] = rest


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
        if offer.client.framework is not framework.account:
            raise InvalidError(f"Offer {ids.text(offer_id)} was made to another framework")
        if offers and offer.role != offers[0].role:
            raise InvalidError("Aggregated offers must be allocated to the same role")
        if offers and offer.agent is not offers[0].agent:
            raise InvalidError("Aggregated offers must belong to one single agent")
        offers.append(offer)
    return offers


def _refuse_all(master: Master, framework: Framework, call: views.SchedulerCall.Accept, cause: str) -> Job:
    for offer_id in call.offer_ids[:]:
        if offer := _take_offer(master, framework, offer_id):
            master.allocator.discard(offer)
        yield None
    for operation in call.operations:
        if operation.type in _LAUNCHES:
            is_group = operation.type == _LAUNCH_GROUP
            tasks = operation.launch_group.task_group.tasks if is_group else operation.launch.task_infos
            yield from fail_tasks(master, framework, tasks, InvalidOffersError(cause))
        else:
            refuse_operation(framework, (yield from _in_full(operation)), InvalidOffersError(cause))
        yield None


def _in_full(operation: views.Offer.Operation) -> Steps[pb.Offer.Operation]:
    """Parse an operation in full, dropping the fields that belong to other types of operation."""
    full = Operation.FromString(operation.SerializeToString())
    for field, _ in full.ListFields():
        if field.name not in ("type", "id", Operation.Type.Name(full.type).lower()):
            full.ClearField(field.name)  # type: ignore[arg-type]
    return (yield from mend_in_steps(full))
