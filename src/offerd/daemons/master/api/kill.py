"""POST /offerd/kill: an operator kills one task of any framework. Mesos has no such call."""

import asyncio

from offerd.daemons.master.access import MasterAccess
from offerd.master.state.master import Master
from offerd.master.tasks.kills import send_kill
from offerd.model.errors import ConflictError, InvalidError, NotFoundError
from offerd.model.parsers import number
from offerd.model.tasks import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.net.http import ACCEPTED, Answer, Request, Response, parameter
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

MAX_GRACE_SECONDS = 10**9


def kill_task(master: Master, access: MasterAccess, request: Request) -> Answer:
    """Serve the request, whose form has `frameworkId`, `taskId`, and optionally `grace` in seconds."""
    form = request.form
    framework_id, task_id = parameter(form, "frameworkId"), parameter(form, "taskId")
    # TEARDOWN's ACL applies. A new ACL would be missing from existing rules, and so be open to all by default.
    access.admit_like(master, request.caller, "TEARDOWN", framework_id={"value": framework_id})
    key, policy = ids.encode(task_id), _policy(form.get("grace"))
    if (framework := master.frameworks.get(ids.encode(framework_id))) is None:
        raise NotFoundError(f"No framework has the ID {framework_id!r}")
    if key not in framework.tasks and key in framework.unreachable_tasks:
        raise ConflictError(f"The agent of task {task_id!r} is unreachable; wait for it, or mark it gone")
    if (task := framework.tasks.get(key)) is None:
        raise NotFoundError(f"Framework {framework_id} has no live task {task_id!r}")
    if task.state in TERMINAL_TASK_STATES:
        raise NotFoundError(f"Task {task_id!r} has ended already, as {TASK_STATE_NAMES[task.state]}")
    send_kill(master, task, policy, internal.KillCause(message="an operator killed it"))
    return _accepted_once_stored(master)


async def _accepted_once_stored(master: Master) -> Response:
    stored = asyncio.Event()
    master.store.when_durable(stored.set)
    await stored.wait()
    return ACCEPTED


def _policy(grace: str | None) -> bytes | None:
    if grace is None:
        return None
    try:
        seconds = number(0, MAX_GRACE_SECONDS)(grace)
    except ValueError as error:
        raise InvalidError(f"Bad 'grace': {error}, in seconds") from None
    return pb.KillPolicy(grace_period=pb.DurationInfo(nanoseconds=round(seconds * 1e9))).SerializeToString()
