"""The names, types and help texts of the master's Prometheus metrics. `metrics` gives their values."""

from offerd.model.metrics import Family


def _gauge(name: str, meaning: str, *labels: str) -> Family:
    return Family(f"offerd_master_{name}", "gauge", meaning, labels)


def _counter(name: str, meaning: str, *labels: str) -> Family:
    return Family(f"offerd_master_{name}", "counter", meaning, labels)


def _histogram(name: str, meaning: str) -> Family:
    return Family(f"offerd_master_{name}_seconds", "histogram", meaning)


ELECTED = _gauge("elected", "1 on the master that leads, and 0 on a standby.")
UPTIME = _gauge("uptime_seconds", "Time since this master began to lead, or since a standby started.")
SUBSCRIBERS = _gauge("event_subscribers", "Open streams of operator events.")

AGENTS = _gauge("agents", "Agents that are active, inactive or unreachable.", "state")
AGENTS_DISCONNECTED = _gauge("agents_disconnected", "Inactive agents whose connection has broken.")
AGENTS_IN_TRANSITION = _gauge("agents_in_transit", "Agents whose joining or leaving is being written to the registry.")
AGENT_REGISTRATIONS = _counter("agent_registrations", "Agents that joined as new, or returned.", "kind")
AGENT_REMOVALS = _counter("agent_removals", "Agents that were unhealthy, unregistered or replaced.", "reason")
FRAMEWORKS = _gauge("frameworks", "Frameworks that are active or inactive.", "state")
FRAMEWORKS_DISCONNECTED = _gauge("frameworks_disconnected", "Frameworks that are within their failover timeout.")

CAPACITY = _gauge("resource_capacity", "What the agents have. mem and disk are in MB.", "resource")
USED = _gauge("resource_used", "What tasks and executors hold.", "resource")
OFFERED = _gauge("resource_offered", "What is in outstanding offers.", "resource")
REVOCABLE_CAPACITY = _gauge("revocable_capacity", "The revocable part of what the agents have.", "resource")
REVOCABLE_USED = _gauge("revocable_used", "The revocable part of what tasks and executors hold.", "resource")

OFFERS = _gauge("offers_outstanding", "Offers that await an answer.")
REQUESTED = _gauge("requested_tasks", "Tasks that frameworks have requested, and have not been offered room for.")
TASKS = _gauge("tasks", "Tasks that have not ended.", "state")
TASKS_ENDED = _counter("tasks_ended", "Tasks that have ended.", "state")
TASK_REASONS = _counter(
    "task_end_reasons", "Tasks that ended or became unreachable for a stated reason.", "state", "source", "reason"
)
OPERATIONS = _gauge("operations", "Operations on resources, by their latest state.", "type", "state")
CALLS = _counter("calls", "Calls of subscribed frameworks.", "type")
MESSAGES = _counter("messages", "Messages of agents, and subscriptions of frameworks.", "type")
INVALID = _counter("invalid_messages", "Updates, acknowledgements and messages that were dropped.", "type")

OFFER_LATENCY = _histogram("offer_latency", "From resources being freed or asked for to the agent's next offer.")
OFFER_HELD = _histogram("offer_held", "From an offer to its being accepted, declined or rescinded.")
LAUNCH_LATENCY = _histogram("launch_latency", "From the ACCEPT of a task to its first TASK_RUNNING.")

ROLE_WEIGHT = _gauge("role_weight", "The weight of a role.", "role")
ROLE_SHARE = _gauge("role_dominant_share", "The dominant share of a role that has frameworks.", "role")
ROLE_FILTERS = _gauge("role_offer_filters", "Declined offers that are still refused.", "role")
ROLE_USED = _gauge("role_used", "What tasks and executors hold, in a role and below it.", "role", "resource")
ROLE_OFFERED = _gauge("role_offered", "What is offered, to a role and below it.", "role", "resource")
ROLE_CONSUMED = _gauge("role_consumed", "What counts against quota: reservations and other use.", "role", "resource")
ROLE_GUARANTEE = _gauge("role_guarantee", "The guarantee of a role's quota.", "role", "resource")
ROLE_LIMIT = _gauge("role_limit", "The limit of a role's quota.", "role", "resource")

_FRAMEWORK = ("framework_id", "framework")
FRAMEWORK_ACTIVE = _gauge("framework_active", "1 while a framework is subscribed and active.", *_FRAMEWORK)
FRAMEWORK_TASKS = _gauge("framework_tasks", "A framework's tasks that have not ended.", *_FRAMEWORK, "state")
FRAMEWORK_ENDED = _counter("framework_tasks_ended", "A framework's tasks that have ended.", *_FRAMEWORK, "state")
FRAMEWORK_OFFERS = _counter("framework_offers", "Offers sent, accepted, declined or rescinded.", *_FRAMEWORK, "event")
