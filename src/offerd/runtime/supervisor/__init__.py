"""The supervisor: one small process that starts all of an agent's tasks and executors, and is their parent.

Only a parent learns how a process ended, so the parent has to outlive the agent. It imports the standard library
alone. It exits once it has neither an agent nor a running process. Its own parent is the reaper, which copies the
tasks' output. Each of the two replaces the other if that is killed (see `startup`).

The agent talks to it over a Unix socket, one JSON value per line. A process is named by a key that the agent picks.

    agent:       {"launch": PLAN}                                   see `plan`
                 {"signal": {"key", "number"}}
                 {"limit": {"key", "limits"}}                       see `cgroups`
                 {"evict": {"key", "limitation", "error"}}          kill it and its members, and report this cause
                 {"forget": {"key"}}
                 {"stop": {}}                                       kill all processes, and exit
    supervisor:  {"version", "pid", "history", "layout", "processes": [REPORT...], "notes": {KEY: NOTES}}  at first
                 REPORT                                             whenever a process starts or ends
                 NUMBER                                             so many more requests have been carried out

A REPORT is {"key", "pid", "running", "status", "error", "limitation"}, where `status` is a wait status. An ended
process is reported to every new agent until one says `forget`. An upgraded agent meets the supervisor of the older
release, so a change to these messages or to the journal needs a new VERSION.
"""

VERSION = 2
SOCKET_NAME = f"socket.v{VERSION}"
JOURNAL_PREFIX = "journal.v"
JOURNAL_NAME = f"{JOURNAL_PREFIX}{VERSION}"
LAYOUT_NAME = f"cgroups.v{VERSION}"
