"""Agents' own identities. Each stands for one machine, and an agent ID stays with the identity that registered it."""

from offerd.master.agents.removal import remove_agent, shut_down
from offerd.master.state.agents import AgentReport
from offerd.master.state.lifecycle import AgentChange
from offerd.master.state.master import Master
from offerd.model.access.users import AGENT_PREFIX
from offerd.model.errors import ForbiddenError
from offerd.wire import ids
from offerd.wire.proto.registry_pb2 import AgentOwner

REVOKED = "Agent's identity has been revoked"


def check_identity(master: Master, report: AgentReport) -> None:
    """Refuse an agent that claims another's ID or hostname, and note its identity in the report."""
    identity = report.identity = master.services.identity_of(report.pid)
    owner = master.registry.agent_owners.get(report.id)
    if owner and owner.principal != identity:
        raise ForbiddenError(
            f"Agent {ids.text(report.id)} belongs to '{owner.principal}'. "
            "Start the agent with that identity's --security_dir, or with an empty --work_dir"
        )
    if identity is None:
        return
    hostname = report.info.hostname.lower()
    namesake = master.evaluator.user(AGENT_PREFIX + hostname)
    if namesake and namesake.name != identity and hostname != "localhost":
        raise ForbiddenError(f"The hostname {hostname} belongs to '{namesake.name}'. Give another --hostname")


def record_identity(master: Master, report: AgentReport) -> None:
    if report.identity:
        master.registry.agent_owners.put(report.id, AgentOwner(principal=report.identity))


def is_revoked(master: Master, agent_id: bytes) -> bool:
    owners = master.registry.agent_owners
    return agent_id in owners.encoded and not master.evaluator.user(owners[agent_id].principal)


def remove_agents_of(master: Master, identity: str) -> None:
    """Shut down the agents of a revoked identity. Any that are away cannot authenticate again."""
    owned = AgentOwner(principal=identity).SerializeToString()
    for agent_id in [key for key, owner in master.registry.agent_owners.encoded.items() if owner == owned]:
        if (agent := master.agents.get(agent_id)) and not agent.removed:
            shut_down(master, agent.pid, REVOKED)
            if master.agents.allows(agent_id, AgentChange.REMOVED):
                remove_agent(master, agent_id, agent.hostname, REVOKED)
