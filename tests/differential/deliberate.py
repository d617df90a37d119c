"""Where offerd differs from Mesos on purpose, and why. docs/reference/compatibility.md tells users the same."""

# Words of a refusal by offerd.
REFUSED_BY_OFFERD = {
    "Invalid request ": "Mesos ignores REQUEST, and offerd acts on it.",
    "is listed twice": "Mesos keeps one of the two quotas or volumes, without a word.",
    "default '*' role": "Mesos refuses this too, except in its older calls.",
    "Unknown offer operation": "Mesos drops it without the feedback that it asked for.",
    "Resource 'disk': '": "A volume's ID is always checked. Mesos may refuse the same call later, with 409.",
    "Resource 'disk': ID": "The same.",
    "acknowledge its status first": "Mesos lets two open operations share an ID, and cannot tell them apart.",
    "has no quota set": "Removing a quota that is not there can crash Mesos.",
}

# Words of a refusal by Mesos, of a step that offerd takes.
REFUSED_BY_MESOS = {
    "on nested role": "Nested roles can have quota.",
    "already has quota": "Mesos goes on counting a quota that UPDATE_QUOTA has cleared.",
}

# Patterns for a step's label followed by a line of its report.
DIFFERENT_FACTS = {
    r"only offerd .* = (\[\]|\{\})$": "An empty list or object where Mesos has no key.",
    r"only Mesos \.body\.get_operations = \{\}": "The other half of that.",
    r"only offerd .*offerd_(version|daemon)": "It says what it is.",
    r"only offerd .*(executor_pid|status(es\[\])?\.executor_id|statistics\.|body\.port)": "Extra keys.",
    r"\.(build_date|build_user|git_sha|git_tag) =": "They describe a build of Mesos.",
    r"only Mesos .*((info|agents\[\])\.checkpoint =|capabilities\[\] = \{\})": "They are not in the v1 schema.",
    r"only Mesos .*statuses\[\]\.data": "The data of old statuses, which may be large, is not kept.",
    r"(drained|torn down|events).*only offerd .*status(es\[\])?\.message": "A kill's update says what caused the kill.",
    r"only offerd .*(agent_removed|AGENT_REMOVED)": "It is also sent for an agent that is unreachable or gone.",
    r"mark_gone: .*(unreachable_tasks|completed_tasks)": "Mesos lists a gone agent's lost task as unreachable.",
    r"mark_gone: .*roles\[\]\.frameworks": "A framework that has not subscribed is in a role only while it uses it.",
    r"later mark_gone: .*only Mesos .*frameworks\[\]\.reregistered_time": (
        "When a framework returns after a failover, Mesos reads its clock twice, and shows this if it ticked between."
    ),
    r"/registry .*\.(master|minimum_capabilities|machines|resources|\w+ = \{\})": "It holds what import needs.",
    r"charset=utf-8|HEAD /maintenance/status": "These are taken, where Mesos refuses them.",
    r"0\.0001.*\.quotas": "Quota is kept in thousandths.",
    r"only Mesos .*consumed\.ports": "Quota counts scalars only.",
    r"only Mesos \.body\.(allocator/mesos/(allocation_run|quota/roles//)|registrar/(state_|registry_size|log/ens))": (
        "Measurements of parts that only Mesos has."
    ),
    r"only Mesos \.body\.resource_provider_manager/": "The same, on the agent.",
    r"only Mesos \.body\.containerizer/mesos/": "The same.",
    r"drained: agent .* only Mesos .*drain_(config|start)": "An agent's drain ends with its last task, not executor.",
    r"\.master_hostname =": "An agent does not look up the name of its master.",
    r"agent \S+ +only Mesos \.body\.(master|allocator|registrar)/": "The real agent's process also holds a master.",
}

# Flags whose value in the real daemons is not offerd's default.
DIFFERENT_DEFAULTS = {
    **dict.fromkeys(("hostname", "isolation", "launcher"), "The real agent's launcher sets these."),
    **dict.fromkeys(
        ["authenticate_agents", "authenticate_frameworks"]
        + [f"authenticate_http_{it}" for it in ("frameworks", "executors", "readonly", "readwrite")],
        "Each is on if there are credentials.",
    ),
    "docker_registry": "It is left to skopeo.",
    "enforce_container_disk_quota": "Unset, it is on unless the flags may be Mesos's.",
    "fetcher_cache_dir": "It is in the work directory.",
    "reconfiguration_policy": "An agent may come back with more than it had.",
}
