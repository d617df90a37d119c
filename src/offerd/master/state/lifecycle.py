"""The states of agents and frameworks, and every change between them.

A pair that is missing from a table cannot happen. Where a peer could cause it, the handler checks first; a change
that is made all the same is a bug, and stops the master.
"""

from enum import StrEnum, auto


class AgentState(StrEnum):
    """The master has an `Agent` record from REGISTERED or REREGISTERING until a removal is finished."""

    UNKNOWN = auto()  # Not in the registry.
    RECOVERED = auto()  # Admitted by an earlier master, and not back yet.
    ADMITTING = auto()  # The agent's report waits until the registry lists the agent as admitted.
    REGISTERED = auto()  # The only state in which it gets offers.
    DISCONNECTED = auto()  # The link has closed. Checkpointed tasks wait for --agent_reregister_timeout.
    REREGISTERING = auto()  # The work that it reported is being added to the master's records, in steps.
    INTERRUPTED = auto()  # The link closed during REREGISTERING, and that job has yet to notice.
    # In these three the master waits for the registry, and then tells frameworks what became of each task.
    MARKING_UNREACHABLE = auto()
    MARKING_GONE = auto()
    REMOVING = auto()
    UNREACHABLE = auto()  # The agent may return, and its tasks may still be running.
    GONE = auto()  # An operator has said that it will never return.


class AgentChange(StrEnum):
    REPORT_RECEIVED = auto()  # The agent has asked to register or to re-register.
    REGISTRATION_STORED = auto()
    REREGISTRATION_STORED = auto()
    REPORT_APPLIED = auto()
    LINK_CLOSED = auto()
    TIMED_OUT = auto()  # The agent missed too many pings, or did not re-register in time.
    MARKED_GONE = auto()
    REMOVED = auto()  # The agent unregistered, its machine was taken down, or a new agent took its address.
    REMOVAL_FINISHED = auto()
    PRUNED = auto()  # The registry has forgotten it, by --registry_max_agent_age or --registry_max_agent_count.


AGENT_TRANSITIONS = {
    # Joining and returning: see `agents.registration`. Agents repeat their reports, so one without a row is ignored.
    (AgentState.UNKNOWN, AgentChange.REPORT_RECEIVED): AgentState.ADMITTING,
    (AgentState.RECOVERED, AgentChange.REPORT_RECEIVED): AgentState.ADMITTING,
    (AgentState.UNREACHABLE, AgentChange.REPORT_RECEIVED): AgentState.ADMITTING,
    # GONE has no such row. As in Mesos, that agent is shut down, since its tasks were reported gone.
    (AgentState.ADMITTING, AgentChange.REGISTRATION_STORED): AgentState.REGISTERED,
    (AgentState.ADMITTING, AgentChange.REREGISTRATION_STORED): AgentState.REREGISTERING,
    # An agent that has a record keeps its state until its new report is stored.
    (AgentState.REGISTERED, AgentChange.REPORT_RECEIVED): AgentState.REGISTERED,
    (AgentState.DISCONNECTED, AgentChange.REPORT_RECEIVED): AgentState.DISCONNECTED,
    (AgentState.REGISTERED, AgentChange.REREGISTRATION_STORED): AgentState.REREGISTERING,
    (AgentState.DISCONNECTED, AgentChange.REREGISTRATION_STORED): AgentState.REREGISTERING,
    (AgentState.REREGISTERING, AgentChange.REPORT_APPLIED): AgentState.REGISTERED,
    (AgentState.INTERRUPTED, AgentChange.REPORT_APPLIED): AgentState.DISCONNECTED,
    # Going away: see `agents.removal`.
    (AgentState.REGISTERED, AgentChange.LINK_CLOSED): AgentState.DISCONNECTED,
    (AgentState.REREGISTERING, AgentChange.LINK_CLOSED): AgentState.INTERRUPTED,
    (AgentState.RECOVERED, AgentChange.TIMED_OUT): AgentState.MARKING_UNREACHABLE,
    (AgentState.REGISTERED, AgentChange.TIMED_OUT): AgentState.MARKING_UNREACHABLE,
    (AgentState.DISCONNECTED, AgentChange.TIMED_OUT): AgentState.MARKING_UNREACHABLE,
    (AgentState.ADMITTING, AgentChange.REMOVED): AgentState.REMOVING,
    (AgentState.REGISTERED, AgentChange.REMOVED): AgentState.REMOVING,
    (AgentState.DISCONNECTED, AgentChange.REMOVED): AgentState.REMOVING,
    (AgentState.REREGISTERING, AgentChange.REMOVED): AgentState.REMOVING,
    (AgentState.INTERRUPTED, AgentChange.REMOVED): AgentState.REMOVING,
    (AgentState.RECOVERED, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.ADMITTING, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.REGISTERED, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.DISCONNECTED, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.REREGISTERING, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.INTERRUPTED, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.MARKING_UNREACHABLE, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.UNREACHABLE, AgentChange.MARKED_GONE): AgentState.MARKING_GONE,
    (AgentState.MARKING_UNREACHABLE, AgentChange.REMOVAL_FINISHED): AgentState.UNREACHABLE,
    (AgentState.MARKING_GONE, AgentChange.REMOVAL_FINISHED): AgentState.GONE,
    (AgentState.REMOVING, AgentChange.REMOVAL_FINISHED): AgentState.UNKNOWN,
    (AgentState.UNREACHABLE, AgentChange.PRUNED): AgentState.UNKNOWN,
    (AgentState.GONE, AgentChange.PRUNED): AgentState.UNKNOWN,
    # With a very low limit, the registry forgets an agent before frameworks have been told. They are told all the same.
    (AgentState.MARKING_UNREACHABLE, AgentChange.PRUNED): AgentState.MARKING_UNREACHABLE,
    (AgentState.MARKING_GONE, AgentChange.PRUNED): AgentState.MARKING_GONE,
}

CONNECTED_STATES = frozenset({AgentState.REGISTERED, AgentState.REREGISTERING})
REMOVAL_STATES = frozenset({AgentState.MARKING_UNREACHABLE, AgentState.MARKING_GONE, AgentState.REMOVING})
# The master's own work ends each of these states. Until then, its records of the agent's tasks may be incomplete.
TRANSIENT_STATES = REMOVAL_STATES | {AgentState.ADMITTING, AgentState.REREGISTERING, AgentState.INTERRUPTED}


class FrameworkState(StrEnum):
    RECOVERED = auto()  # No scheduler has subscribed to this master yet. Every record begins here.
    ACTIVE = auto()  # The only state in which it gets offers.
    INACTIVE = auto()  # The framework's v0 driver has aborted, and is still connected.
    DISCONNECTED = auto()  # The framework's tasks run on until its failover timeout.
    REMOVED = auto()


class FrameworkChange(StrEnum):
    SUBSCRIBED = auto()
    DEACTIVATED = auto()
    STREAM_CLOSED = auto()
    REMOVAL_STORED = auto()  # After a teardown or the failover timeout. Its ID can never subscribe again.
    FORGOTTEN = auto()  # To free memory: see `AbsentFrameworks`. Its ID can subscribe again, and gets a new record.


FRAMEWORK_TRANSITIONS = {
    (FrameworkState.RECOVERED, FrameworkChange.SUBSCRIBED): FrameworkState.ACTIVE,
    (FrameworkState.ACTIVE, FrameworkChange.SUBSCRIBED): FrameworkState.ACTIVE,  # A scheduler fails over.
    (FrameworkState.INACTIVE, FrameworkChange.SUBSCRIBED): FrameworkState.ACTIVE,
    (FrameworkState.DISCONNECTED, FrameworkChange.SUBSCRIBED): FrameworkState.ACTIVE,
    (FrameworkState.ACTIVE, FrameworkChange.DEACTIVATED): FrameworkState.INACTIVE,
    (FrameworkState.INACTIVE, FrameworkChange.DEACTIVATED): FrameworkState.INACTIVE,
    (FrameworkState.ACTIVE, FrameworkChange.STREAM_CLOSED): FrameworkState.DISCONNECTED,
    (FrameworkState.INACTIVE, FrameworkChange.STREAM_CLOSED): FrameworkState.DISCONNECTED,
    (FrameworkState.RECOVERED, FrameworkChange.REMOVAL_STORED): FrameworkState.REMOVED,
    (FrameworkState.ACTIVE, FrameworkChange.REMOVAL_STORED): FrameworkState.REMOVED,
    (FrameworkState.INACTIVE, FrameworkChange.REMOVAL_STORED): FrameworkState.REMOVED,
    (FrameworkState.DISCONNECTED, FrameworkChange.REMOVAL_STORED): FrameworkState.REMOVED,
    (FrameworkState.DISCONNECTED, FrameworkChange.FORGOTTEN): FrameworkState.REMOVED,
}
