"""The child of a `MesosSchedulerDriver`: a framework's subscription, as Apache's driver presents it."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import time
from dataclasses import replace
from typing import NoReturn

from offerd.client.connection.config import own_account
from offerd.client.connection.http import NotLoggedInError
from offerd.client.connection.login import Login
from offerd.client.connection.master import MasterConnection
from offerd.client.racing import race
from offerd.client.scheduler.subscription import LONGEST_RETRY_SECONDS, FrameworkError, Subscription
from offerd.jvm.channel import Channel, Frame
from offerd.model.errors import InvalidError, NotFoundError, OfferdError, UnavailableError, UnsupportedError
from offerd.store import flag_files
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints
from offerd.wire.proto.scheduler_pb2 import Call, Event

log = logging.getLogger(__name__)

LEAVE_SECONDS = 5.0  # How long a driver that stops waits for the master to take its calls.
_Operation = pb.Offer.Operation


async def serve(channel: Channel) -> None:
    if not (start := await anext(channel, None)):
        return
    address = _address(start.text())
    login = _login(address, start.message(pb.Credential))
    async with MasterConnection(address, login) as master:
        driver = _Driver(channel, master, start.message(pb.FrameworkInfo), start.texts())
        channel.send("started")
        try:
            await race(driver.take_calls(), driver.stay_subscribed())
        except FrameworkError as error:  # Frameworks compare the message with Mesos's.
            channel.send("error", error.reason)
        except NotLoggedInError as error:
            channel.send("error", f"Master refused authentication. {error}")


def _address(master: str) -> str:
    if master in ("local", "localquiet"):
        raise UnsupportedError("The driver starts no cluster of its own. Run 'offerd local', and give its address.")
    if not master.startswith("file://"):
        return master
    try:
        return flag_files.read_text(flag_files.path(master)).strip()
    except (OSError, ValueError) as error:
        raise InvalidError(f"Cannot read the master's address from {master}: {error}") from None


def _login(master: str, credential: pb.Credential) -> Login:
    """The command line's login, under what the framework gives: its credential, and libmesos's variables for TLS."""
    login = Login.find(master)
    if credential.principal:
        login = replace(login, config=replace(login.config, principal=credential.principal, secret=credential.secret))
    if os.environ.get("LIBPROCESS_SSL_ENABLED") in ("1", "true"):
        names = "ca_file", "cert_file", "key_file"
        files = {name: file for name in names if (file := os.environ.get(f"LIBPROCESS_SSL_{name.upper()}"))}
        login = replace(login, scheme="https", config=replace(login.config, **files))  # type: ignore[arg-type]
    return login


class _Driver:
    def __init__(
        self, channel: Channel, master: MasterConnection, info: pb.FrameworkInfo, suppressed: list[str]
    ) -> None:
        self._channel, self._master = channel, master
        self._info = self._completed(info)
        self._suppressed, self._constraints = set(suppressed), OfferConstraints()
        self._subscription: Subscription | None = None  # None until a master has answered.
        self._offers: set[str] = set()  # Those that the scheduler has yet to answer.
        self._has_registered = False
        self._is_ending = False  # The driver has been aborted or stopped.
        self._has_unsent_settings = False  # They have changed since a SUBSCRIBE that may be on its way.
        self._has_ended = asyncio.Event()

    @property
    def _connected(self) -> Subscription | None:
        return self._subscription if self._subscription and self._subscription.connected else None

    async def stay_subscribed(self) -> None:
        """A driver that is ending does not subscribe again, where it could take the place of its successor."""
        await race(self._subscribe_for_ever(), self._has_ended.wait())

    async def take_calls(self) -> None:
        """A JVM that ends without `stop` leaves its tasks running, for the framework's failover timeout."""
        tear_down = False
        async for frame in self._channel:
            if frame.name == "stop":
                tear_down = not frame.flag()
                break
            self._take(frame)
        self._is_ending = True
        if subscription := self._connected:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LEAVE_SECONDS):
                    await subscription.leave(tear_down)

    async def _subscribe_for_ever(self) -> NoReturn:
        master, last_warning = self._master, ""
        while True:
            try:
                self._subscription = Subscription(
                    *(master.http, master.leader, self._info, self._receive, self._lost),
                    master_has_limits=await master.is_offerd(),
                    on_refused=self._refused,
                    subscribe_with=self._subscribe_with,
                )
                await self._subscription.run(patience=math.inf)
            except (UnavailableError, NotFoundError) as error:
                if last_warning != (last_warning := str(error)):
                    log.warning("%s The driver keeps trying.", error)
            await asyncio.sleep(LONGEST_RETRY_SECONDS / 2)

    def _completed(self, info: pb.FrameworkInfo) -> pb.FrameworkInfo:
        info.user, info.hostname = info.user or own_account(), info.hostname or socket.gethostname()
        if principal := info.principal or self._master.login.config.principal:
            info.principal = principal
        if not info.id.value:
            info.ClearField("id")
        return info

    def _subscribe_with(self, info: pb.FrameworkInfo) -> Call.Subscribe:
        self._has_unsent_settings = False
        return Call.Subscribe(
            framework_info=info, suppressed_roles=sorted(self._suppressed), offer_constraints=self._constraints
        )

    def _take(self, frame: Frame) -> None:
        match frame.name:
            case "launchTasks":
                offer_ids, launch = (
                    frame.messages(pb.OfferID),
                    _Operation.Launch(task_infos=frame.messages(pb.TaskInfo)),
                )
                self._accept(offer_ids, [_Operation(type=_Operation.LAUNCH, launch=launch)], frame.message(pb.Filters))
            case "acceptOffers":
                self._accept(frame.messages(pb.OfferID), frame.messages(_Operation), frame.message(pb.Filters))
            case "declineOffer":
                self._decline([frame.message(pb.OfferID)], frame.message(pb.Filters))
            case "acknowledgeStatusUpdate":
                status = frame.message(pb.TaskStatus)
                if status.uuid and status.HasField("agent_id"):  # The master's own updates need none.
                    details = Call.Acknowledge(agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid)
                    self._send(Call(type=Call.ACKNOWLEDGE, acknowledge=details))
            case "killTask":
                self._send(Call(type=Call.KILL, kill=Call.Kill(task_id=frame.message(pb.TaskID))))
            case "reconcileTasks":
                tasks = [
                    Call.Reconcile.Task(task_id=it.task_id, agent_id=it.agent_id if it.HasField("agent_id") else None)
                    for it in frame.messages(pb.TaskStatus)
                ]
                self._send(Call(type=Call.RECONCILE, reconcile=Call.Reconcile(tasks=tasks)))
            case "sendFrameworkMessage":
                message = Call.Message(
                    executor_id=frame.message(pb.ExecutorID), agent_id=frame.message(pb.AgentID), data=frame.data()
                )
                self._send(Call(type=Call.MESSAGE, message=message))
            case "requestResources":
                self._send(Call(type=Call.REQUEST, request=Call.Request(requests=frame.messages(pb.Request))))
            case "reviveOffers":
                roles = frame.texts()
                self._suppressed -= set(roles or self._suppressed)
                self._send_setting(Call(type=Call.REVIVE, revive=Call.Revive(roles=roles)))
            case "suppressOffers":
                roles = frame.texts()
                self._suppressed.update(roles or self._info.roles)
                self._send_setting(Call(type=Call.SUPPRESS, suppress=Call.Suppress(roles=roles)))
            case "updateFramework":
                self._update(frame.message(pb.FrameworkInfo), frame.texts(), frame.message(OfferConstraints))
            case "abort":
                self._abort()

    def _send(self, call: Call) -> None:
        """A call is dropped while there is no master."""
        if self._subscription:
            self._subscription.send(call)

    def _send_setting(self, call: Call) -> None:
        self._has_unsent_settings = not self._connected
        self._send(call)

    def _send_all_settings(self) -> None:
        update = Call.UpdateFramework(
            framework_info=self._info, suppressed_roles=sorted(self._suppressed), offer_constraints=self._constraints
        )
        self._send_setting(Call(type=Call.UPDATE_FRAMEWORK, update_framework=update))

    def _update(self, info: pb.FrameworkInfo, suppressed: list[str], constraints: OfferConstraints) -> None:
        if not self._info.id.value:
            self._channel.send("error", "updateFramework must not be called before the framework has registered.")
        elif info.id.value != self._info.id.value:
            self._channel.send("error", f"updateFramework needs the ID {self._info.id.value!r}, not {info.id.value!r}.")
        else:
            self._info.CopyFrom(self._completed(info))
            self._suppressed, self._constraints = set(suppressed), constraints
            self._send_all_settings()

    def _accept(self, offer_ids: list[pb.OfferID], operations: list[_Operation], filters: pb.Filters) -> None:
        if any(operation.HasField("id") for operation in operations):
            self._channel.send("error", "An operation has an 'id', but this driver gives no feedback on operations.")
        elif self._connected:
            self._offers.difference_update(it.value for it in offer_ids)
            accept = Call.Accept(offer_ids=offer_ids, operations=operations, filters=filters)
            self._send(Call(type=Call.ACCEPT, accept=accept))
        else:
            self._drop_tasks(operations, pb.TaskStatus.REASON_MASTER_DISCONNECTED, "Master disconnected")

    def _drop_tasks(self, operations: list[_Operation], reason: pb.TaskStatus.Reason.ValueType, message: str) -> None:
        """Report tasks that no master has seen, for which the scheduler would otherwise wait."""
        is_aware = any(it.type == pb.FrameworkInfo.Capability.PARTITION_AWARE for it in self._info.capabilities)
        status = pb.TaskStatus(
            state=pb.TASK_DROPPED if is_aware else pb.TASK_LOST,
            source=pb.TaskStatus.SOURCE_MASTER,
            reason=reason,
            message=message,
            timestamp=time.time(),
        )
        for operation in operations:
            for task in *operation.launch.task_infos, *operation.launch_group.task_group.tasks:
                status.task_id.CopyFrom(task.task_id)
                self._channel.send("statusUpdate", status)

    def _decline(self, offer_ids: list[pb.OfferID], filters: pb.Filters | None = None) -> None:
        self._offers.difference_update(it.value for it in offer_ids)
        self._send(Call(type=Call.DECLINE, decline=Call.Decline(offer_ids=offer_ids, filters=filters)))

    def _abort(self) -> None:
        """v1 cannot deactivate a framework, and closing the stream would start its failover timeout."""
        self._is_ending = True
        self._send(Call(type=Call.SUPPRESS, suppress=Call.Suppress()))
        self._decline([pb.OfferID(value=it) for it in self._offers])
        if not self._connected:
            self._has_ended.set()

    def _refused(self, error: OfferdError, call: Call) -> bool:
        """Under Apache's driver, a bad call is only logged, unless it would have changed the framework."""
        log.warning("%s was refused. %s", Call.Type.Name(call.type), error)
        if call.type == Call.UPDATE_FRAMEWORK:
            self._channel.send("error", str(error))
        self._drop_tasks(call.accept.operations[:], pb.TaskStatus.REASON_TASK_INVALID, str(error))
        return True

    def _lost(self, error: OfferdError) -> None:
        self._offers.clear()
        if self._is_ending:
            self._has_ended.set()
        else:
            log.warning("Disconnected. %s", error)
            self._channel.send("disconnected")

    def _receive(self, event: Event) -> None:
        send = self._channel.send
        match event.type:
            case Event.UPDATE:
                send("statusUpdate", event.update.status)
            case Event.OFFERS if self._is_ending:
                self._decline([offer.id for offer in event.offers.offers])
            case Event.OFFERS if event.offers.offers:
                self._offers.update(offer.id.value for offer in event.offers.offers)
                send("resourceOffers", *event.offers.offers)
            case Event.RESCIND:
                self._offers.discard(event.rescind.offer_id.value)
                send("offerRescinded", event.rescind.offer_id)
            case Event.MESSAGE:
                send("frameworkMessage", event.message.executor_id, event.message.agent_id, event.message.data)
            case Event.FAILURE if event.failure.HasField("executor_id"):
                send("executorLost", event.failure.executor_id, event.failure.agent_id, event.failure.status)
            case Event.FAILURE:
                send("slaveLost", event.failure.agent_id)
            case Event.SUBSCRIBED:
                self._subscribed(event.subscribed)

    def _subscribed(self, subscribed: Event.Subscribed) -> None:
        log.info("Subscribed as framework %s.", subscribed.framework_id.value)
        if self._has_unsent_settings:
            self._send_all_settings()
        if self._has_registered:
            self._channel.send("reregistered", subscribed.master_info)
        else:
            self._channel.send("registered", subscribed.framework_id, subscribed.master_info)
        self._has_registered = True
