"""Who may use each of the agent's endpoints and operator calls.

`authorizer.py` has the checks that need the agent's state, and `senders.py` those of libprocess messages.
"""

from dataclasses import replace

from offerd.daemons.access import CHANGE, COMMON_CALLS, COMMON_ROUTES, READ, Access, Rule, endpoint
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.credential_files import read_credentials, read_key
from offerd.net.auth.http_authenticator import Requirement
from offerd.net.auth.login_tokens import TokenReader
from offerd.net.callers import Realm

# The ACL that is asked about the user of the container that a call names or, for a launch, of its parent.
CONTAINER_ACTIONS = {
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
    "/offerd/archive": Rule(Realm.SANDBOX),
    "/offerd/logs": Rule(Realm.SANDBOX),
    "/offerd/log-sizes": Rule(Realm.SANDBOX),
    **endpoint(Realm.READ, "/containers"),
    **endpoint(Realm.READ, "/monitor/statistics"),
}
CALLS = COMMON_CALLS | {
    **dict.fromkeys(("GET_AGENT", "GET_CONTAINERS", "GET_RESOURCE_PROVIDERS"), READ),
    **dict.fromkeys(CONTAINER_ACTIONS, CHANGE),
    **{
        f"{verb}_RESOURCE_PROVIDER_CONFIG": Rule(Realm.CHANGE, "modify_resource_provider_configs")
        for verb in ("ADD", "UPDATE", "REMOVE")
    },
    "MARK_RESOURCE_PROVIDER_GONE": Rule(Realm.CHANGE, "mark_resource_providers_gone"),
    "PRUNE_IMAGES": Rule(Realm.CHANGE, "prune_images"),
}


class AgentAccess(Access):
    def __init__(self, flags: AgentFlags, logins: TokenReader, has_identity: bool = False) -> None:
        self.has_identity = has_identity  # If so, its master is offerd's, and any framework may be a user's.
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
            **self.authenticator.requirements,
            Realm.MASTER: Requirement.NOTHING if is_open else Requirement.TRUSTED_USER,
            Realm.ANY_EXECUTOR: Requirement.NOTHING if takes_any else Requirement.TRUSTED_USER,
            Realm.EXECUTOR: Requirement.CREDENTIALS if flags.authenticate_http_executors else executors,
        }
        self.authenticator = replace(
            self.authenticator,
            requirements=requirements,
            token_key=key,
            logins=logins,
        )
