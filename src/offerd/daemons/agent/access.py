"""Who may use each of the agent's endpoints and operator calls. `senders` does the same for messages."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from offerd.agent.host import Run
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Executor
from offerd.agent.views.restricted import AgentView, restrict, user_of
from offerd.daemons.access import CHANGE, COMMON_CALLS, COMMON_ROUTES, READ, Access, Rule, endpoint
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.credential_files import read_credentials, read_key
from offerd.daemons.flags.loader import FlagError
from offerd.model.access.acls import Permits
from offerd.model.errors import ForbiddenError
from offerd.net.auth.executor_tokens import issue_token
from offerd.net.auth.http_authenticator import Requirement
from offerd.net.callers import Caller, ExecutorClaims, Realm
from offerd.net.http import Answer, Handler, Request
from offerd.net.server.calls import payload_of
from offerd.runtime.host import LinuxHost
from offerd.runtime.sandboxes.files import SandboxFiles
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call

TOKEN_VARIABLE = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN"

# The ACL that is asked about the user of the container that a call names or, for a launch, of its parent.
_ON_CONTAINERS = {
    **dict.fromkeys(("LAUNCH_CONTAINER", "LAUNCH_NESTED_CONTAINER"), "launch_nested_containers_under_parent_with_user"),
    "LAUNCH_NESTED_CONTAINER_SESSION": "launch_nested_container_sessions_under_parent_with_user",
    "ATTACH_CONTAINER_INPUT": "attach_containers_input",
    "ATTACH_CONTAINER_OUTPUT": "attach_containers_output",
    **{
        f"{verb}_{kind}": f"{verb.lower()}_nested_containers"
        for verb in ("WAIT", "KILL", "REMOVE")
        for kind in ("CONTAINER", "NESTED_CONTAINER")
    },
}
ROUTES = COMMON_ROUTES | {
    "/api/v1/executor": Rule(Realm.EXECUTOR),
    "/api/v1/resource_provider": CHANGE,
    "/offerd/logs": Rule(Realm.SANDBOX),
    "/offerd/log-sizes": Rule(Realm.SANDBOX),
    **endpoint(Realm.READ, "/containers"),
    **endpoint(Realm.READ, "/monitor/statistics"),
}
CALLS = COMMON_CALLS | {
    **dict.fromkeys(("GET_AGENT", "GET_CONTAINERS", "GET_RESOURCE_PROVIDERS"), READ),
    **dict.fromkeys(_ON_CONTAINERS, CHANGE),
    **{
        f"{verb}_RESOURCE_PROVIDER_CONFIG": Rule(Realm.CHANGE, "modify_resource_provider_configs")
        for verb in ("ADD", "UPDATE", "REMOVE")
    },
    "MARK_RESOURCE_PROVIDER_GONE": Rule(Realm.CHANGE, "mark_resource_providers_gone"),
    "PRUNE_IMAGES": Rule(Realm.CHANGE, "prune_images"),
}


class AgentAccess(Access):
    """Call `attach` before serving."""

    def __init__(self, flags: AgentFlags) -> None:
        credentials = read_credentials(flags.http_credentials, "--http_credentials") if flags.http_credentials else {}
        super().__init__(flags, "--http_credentials", credentials, {}, ROUTES, CALLS)
        self.safeguards += "authenticate_http_executors", "require_peer_address_ip_match"
        key = read_key(flags.jwt_secret_key) if flags.jwt_secret_key else b""
        if flags.authenticate_http_executors and not key:
            raise FlagError("--authenticate_http_executors would admit nobody without --jwt_secret_key. Give both.")
        is_open = flags.allow_unauthenticated and not credentials
        takes_any = flags.authenticate_http_executors is False if credentials else is_open
        executors = Requirement.NOTHING if takes_any else Requirement.LOCAL_USER
        requirements = {
            Realm.MASTER: Requirement.NOTHING if is_open else Requirement.TRUSTED_USER,
            Realm.ANY_EXECUTOR: Requirement.NOTHING if takes_any else Requirement.TRUSTED_USER,
            Realm.EXECUTOR: Requirement.CREDENTIALS if flags.authenticate_http_executors else executors,
        }
        self.authenticator = replace(
            self.authenticator, requirements={**self.authenticator.requirements, **requirements}, token_key=key
        )

    def attach(self, agent: Agent, host: LinuxHost) -> None:
        self._agent, self._files = agent, SandboxFiles(host.sandboxes, lambda: agent.id)
        agent.acls = self.flags.acls
        if key := self.authenticator.token_key:
            agent.secrets_for = lambda run: {TOKEN_VARIABLE: issue_token(key, _claims(run))}

    def guard(self, path: str, handler: Handler) -> Handler:
        if self.flags.acls and ROUTES.get(path.removesuffix(".json")) == Rule(Realm.SANDBOX):
            handler = partial(self._serve_file, handler)
        return super().guard(path, handler)

    def view(self, caller: Caller) -> AgentView:
        """What to give to a function that only reads."""
        return restrict(self._agent, self.permits(caller))

    def admit(self, caller: Caller, name: str, call: Call) -> None:
        if name in _ON_CONTAINERS and caller.executor:
            self._admit_to_own_container(caller.executor, payload_of(call))
            caller.peer.is_writing = True
            return
        self.admit_call(caller, name)
        if permits := self.permits(caller):
            if name in _ON_CONTAINERS:
                self._admit_to_container(permits, name, payload_of(call))
            elif CALLS[name].realm is Realm.SANDBOX:
                permits.require("access_sandboxes", [self._user_of_sandbox(payload_of(call).path)])

    def admit_executor(self, caller: Caller, framework_id: str, executor_id: str) -> None:
        if Realm.ANY_EXECUTOR in caller.realms and not caller.executor:
            return
        framework = self._agent.frameworks.get(framework_id)
        executor = framework.executors.get(executor_id) if framework else None
        if caller.executor:
            if executor is None or _claims(executor.run) != caller.executor:
                raise ForbiddenError(f"This token is not that of a running executor '{executor_id}'")
        elif executor is None or not self._runs_as(executor, caller.peer.uid):
            raise ForbiddenError(f"Not admitted: {caller.peer} runs no executor '{executor_id}' here")

    def _runs_as(self, executor: Executor, uid: int | None) -> bool:
        """An image may choose the user, and whoever it is has been given the sandbox."""
        try:
            return Path(self._agent.host.sandbox_path(executor.run)).stat().st_uid == uid
        except OSError:
            return False

    def admit_to_sandboxes(self, caller: Caller, paths: Iterable[str]) -> None:
        if permits := self.permits(caller):
            for path in paths:
                permits.require("access_sandboxes", [self._user_of_sandbox(path)])

    def _serve_file(self, handler: Handler, request: Request) -> Answer:
        if path := request.query.get("path"):
            self.admit_to_sandboxes(request.caller, [path])
        return handler(request)

    def _user_of_sandbox(self, path: str) -> str | None:
        sandbox = Path(self._files.sandbox_of(path))
        framework_id, container_id = sandbox.parts[-5], sandbox.name
        framework = self._agent.frameworks.get(framework_id) or self._agent.completed_frameworks.get(framework_id)
        live = filter(None, [self._agent.executors.get(container_id)])
        for executor in chain(live, framework.completed_executors if framework else ()):
            if executor.run.container_id == container_id:
                return user_of(executor)
        with contextlib.suppress(OSError, KeyError):  # It is older than the agent's memory.
            return sandbox.owner()
        return None

    def _admit_to_container(self, permits: Permits, name: str, call: Any) -> None:
        action, owner, verb = _ON_CONTAINERS[name], self._owner(call.container_id), name.partition("_")[0]
        if owner is None:
            self._admit_without_owner(permits, verb, action, call.container_id)
            return
        task = self._agent.executors.get(call.container_id.value)  # One of a group may have a user of its own.
        users = [user_of(it) for it in (owner, task) if it]
        permits.require(action, users)
        if verb == "LAUNCH":
            permits.require(action.replace("under_parent_with", "as"), [call.command.user or users[0]])

    def _admit_without_owner(self, permits: Permits, verb: str, action: str, container_id: pb.ContainerID) -> None:
        """A standalone container, or a session in a launched one. Either may be any user's."""
        if verb != "ATTACH":
            permits.require(f"{verb.lower()}_standalone_containers")
        parent, standalone = container_id.parent.value, self._agent.families.get("", ())
        if (verb == "ATTACH" or (parent and parent not in standalone)) and not permits.allow_all(action):
            raise ForbiddenError(f"Not authorized: for this container, '{action}' in --acls must allow every user")

    def _admit_to_own_container(self, claims: ExecutorClaims, call: Any) -> None:
        owner = self._owner(call.container_id)
        if owner is None or (owner.parent or owner).run.container_id != claims.container_id:
            raise ForbiddenError("An executor's token is good only for its own container, and those in it")
        if hasattr(call, "command") and call.command.user not in ("", user_of(owner)):
            raise ForbiddenError("An executor may launch only as the user of its container")

    def _owner(self, container_id: pb.ContainerID) -> Executor | None:
        """The executor or the task that this container is, or is in."""
        return self._agent.executors.get(
            (container_id.parent if container_id.HasField("parent") else container_id).value
        )


def _claims(run: Run) -> ExecutorClaims:
    return ExecutorClaims(run.framework_id, run.executor_id, run.container_id)
