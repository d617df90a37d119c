"""The agent's own rules for TLS: plain connections for its executors, and the name that its master must prove."""

from collections.abc import Callable
from dataclasses import replace

from offerd.daemons.agent.executor_v0 import EXECUTOR_MESSAGES
from offerd.daemons.agent.flags import AgentFlags
from offerd.model.services import address_of, host_of
from offerd.net.callers import is_own_address
from offerd.net.http import Request
from offerd.net.tls import Tls

_EXECUTOR_PATHS = tuple(f"/{kind.DESCRIPTOR.full_name}" for kind in EXECUTOR_MESSAGES)


def adapt_tls(flags: AgentFlags, first_master: str, current_master: Callable[[], str], tls: Tls) -> Tls:
    """Let executors do without TLS: they are on this machine, and a task's user must not have the agent's key."""

    def is_plain_peer(address: str) -> bool:
        ip = address.rpartition(":")[0]
        return address != address_of(current_master()) and ip.replace(".", "").isdecimal() and is_own_address(ip)

    master_ip = host_of(first_master)
    names = {master_ip: flags.master[0]} if isinstance(flags.master, tuple) and flags.master[0] != master_ip else {}
    return replace(tls, is_plain_request=_is_executor_request, is_plain_peer=is_plain_peer, names=tls.names | names)


def executor_variables(flags: AgentFlags) -> dict[str, str]:
    """The variables with which an executor that does speak TLS can verify its agent."""
    places = {"LIBPROCESS_SSL_CA_FILE": flags.tls_ca_file, "LIBPROCESS_SSL_CA_DIR": flags.tls_ca_dir}
    return {name: str(place) for name, place in places.items() if place}


def _is_executor_request(request: Request) -> bool:
    if request.is_message:
        return request.path.endswith(_EXECUTOR_PATHS)
    return request.path.removeprefix("/slave(1)") == "/api/v1/executor"
