"""The checks that need the agent's state: whose container, sandbox or executor a request names."""

import contextlib
import shlex
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from offerd.agent.host import Run
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Executor, Framework
from offerd.agent.views.restricted import AgentView, owner_of, restrict, user_of
from offerd.daemons.access import Rule
from offerd.daemons.agent.access import CALLS, CONTAINER_ACTIONS, ROUTES, AgentAccess
from offerd.daemons.audit import describe
from offerd.model.access.evaluator import Permits
from offerd.model.access.privileges import require_granted, require_within
from offerd.model.errors import ForbiddenError
from offerd.net.auth.executor_tokens import issue_token
from offerd.net.callers import Caller, ExecutorClaims, Realm
from offerd.net.http import Answer, Handler, Request
from offerd.net.server.calls import payload_of
from offerd.runtime.sandboxes.directories import recorded_owner
from offerd.runtime.sandboxes.files import SandboxFiles
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call

TOKEN_VARIABLE = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN"


class AgentAuthorizer:
    def __init__(self, access: AgentAccess, agent: Agent, files: SandboxFiles) -> None:
        self.access, self._agent, self._files = access, agent, files

    def guard_sandboxes(self, path: str, handler: Handler) -> Handler:
        """If the route reads sandboxes, make it check the sandbox that each request names."""

        def guarded(request: Request) -> Answer:
            if named := request.query.get("path"):
                self.admit_to_sandboxes(request.caller, [named])
            return handler(request)

        reads_sandboxes = ROUTES.get(path.removesuffix(".json")) == Rule(Realm.SANDBOX)
        return guarded if reads_sandboxes else handler

    def view(self, caller: Caller) -> AgentView:
        """The agent as this caller may see it, for a function that only reads."""
        return restrict(self._agent, self.access.permits(caller), self.access.shows_commands(caller))

    def admit(self, caller: Caller, name: str, call: Call) -> None:
        """Raise unless the caller may make this operator call, on the container or the sandbox that it names."""
        if name in CONTAINER_ACTIONS and caller.executor:
            self._admit_to_own_container(caller.executor, payload_of(call))
            caller.peer.is_writing = True
            return
        self.access.admit_call(caller, name)
        if name in CONTAINER_ACTIONS:
            describe(caller, **self._description(payload_of(call)))
        if permits := self.access.permits(caller):
            if name in CONTAINER_ACTIONS:
                self._admit_to_container(permits, name, payload_of(call))
            elif CALLS[name].realm is Realm.SANDBOX:
                self.admit_to_sandboxes(caller, [payload_of(call).path])

    def admit_to_sandboxes(self, caller: Caller, paths: Iterable[str]) -> None:
        if permits := self.access.permits(caller):
            for path in paths:
                self._admit_to_sandbox(permits, Path(self._files.sandbox_of(path)))

    def _admit_to_sandbox(self, permits: Permits, sandbox: Path) -> None:
        framework_id = sandbox.parts[-5]
        framework = self._agent.frameworks.get(framework_id) or self._agent.completed_frameworks.get(framework_id)
        owner = recorded_owner(sandbox) or (owner_of(framework) if framework else None)
        permits.require("access_sandboxes", [self._user_of_sandbox(sandbox, framework)], owner)

    def _user_of_sandbox(self, sandbox: Path, framework: Framework | None) -> str | None:
        container_id = sandbox.name
        live = filter(None, [self._agent.executors.get(container_id)])
        for executor in chain(live, framework.completed_executors if framework else ()):
            if executor.run.container_id == container_id:
                return user_of(executor)
        with contextlib.suppress(OSError, KeyError):  # The agent has no record of so old a sandbox.
            return sandbox.owner()
        return None

    def _admit_to_container(self, permits: Permits, name: str, call: Any) -> None:
        action, owner, verb = CONTAINER_ACTIONS[name], self._owner(call.container_id), name.partition("_")[0]
        if owner is None:
            self._admit_without_owner(permits, verb, action, call.container_id)
            return
        task = self._agent.executors.get(call.container_id.value)  # A task of a group may have a user of its own.
        users = [user_of(it) for it in (owner, task) if it]
        permits.require(action, users, owner_of(owner.framework))
        if verb == "LAUNCH":
            permits.require(action.replace("under_parent_with", "as"), [call.command.user or users[0]])
            require_granted(permits, call.container)

    def _description(self, call: Any) -> dict[str, object]:
        """What the audit log says of a call on a container. It leaves out the variables, which may be secrets."""
        fields: dict[str, object] = {"container_id": call.container_id.value}
        if owner := self._owner(call.container_id):
            run, principal = owner.run, owner_of(owner.framework) or None
            fields |= {"framework_id": run.framework_id, "executor_id": run.executor_id, "owner": principal}
        if hasattr(call, "command"):
            command = call.command
            fields["command"] = command.value if command.shell else shlex.join(command.arguments or [command.value])
        return fields

    def _admit_without_owner(self, permits: Permits, verb: str, action: str, container_id: pb.ContainerID) -> None:
        """Check a call on a standalone container, or on a session in a launched one. Either may be any user's."""
        if verb != "ATTACH":
            permits.require(f"{verb.lower()}_standalone_containers")
        parent, standalone = container_id.parent.value, self._agent.containers_by_parent.get("", ())
        if (verb == "ATTACH" or (parent and parent not in standalone)) and not permits.allow_all(action):
            raise ForbiddenError(f"Not authorized: for this container, '{action}' in --acls must allow every user")

    def _admit_to_own_container(self, claims: ExecutorClaims, call: Any) -> None:
        owner = self._owner(call.container_id)
        if owner is None or (owner.parent or owner).run.container_id != claims.container_id:
            raise ForbiddenError("An executor's token is good only for its own container, and those in it")
        if not hasattr(call, "command"):
            return
        if call.command.user not in ("", user_of(owner)):
            raise ForbiddenError("An executor may launch only as the user of its container")
        if self.access.has_identity and user_of(owner) != "root" and call.HasField("container"):
            tasks = (pb.Task.FromString(it.body) for it in owner.framework.tasks.values() if it.executor is owner)
            require_within(
                call.container, [pb.ExecutorInfo.FromString(owner.info).container, *(it.container for it in tasks)]
            )

    def _owner(self, container_id: pb.ContainerID) -> Executor | None:
        """The executor or the task that this container is, or is in."""
        outer = container_id.parent if container_id.HasField("parent") else container_id
        return self._agent.executors.get(outer.value)


def executor_secrets(token_key: bytes, run: Run) -> dict[str, str]:
    return {TOKEN_VARIABLE: issue_token(token_key, _claims(run))} if token_key else {}


def admit_executor(agent: Agent, caller: Caller, framework_id: str, executor_id: str) -> None:
    """Raise unless the caller is this executor, by its token or its user, or may speak for any executor."""
    if Realm.ANY_EXECUTOR in caller.realms and not caller.executor:
        return
    framework = agent.frameworks.get(framework_id)
    executor = framework.executors.get(executor_id) if framework else None
    if caller.executor:
        if executor is None or _claims(executor.run) != caller.executor:
            raise ForbiddenError(f"This token is not that of a running executor '{executor_id}'")
    elif executor is None or not _runs_as(agent, executor, caller.peer.uid):
        raise ForbiddenError(f"Not admitted: {caller.peer} runs no executor '{executor_id}' here")
    caller.peer.log_in()


def _runs_as(agent: Agent, executor: Executor, uid: int | None) -> bool:
    """Whether this user owns the executor's sandbox. An image may choose the user, so the record cannot say."""
    try:
        return Path(agent.host.sandbox_path(executor.run)).stat().st_uid == uid
    except OSError:
        return False


def _claims(run: Run) -> ExecutorClaims:
    return ExecutorClaims(run.framework_id, run.executor_id, run.container_id)
