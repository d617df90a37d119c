"""The core of the agent: synchronous functions over one `Agent`, which `state/` defines.

Orders from the master enter at `protocol/messages.py`, reports of processes at `executors/reports.py`, and a start at
`recovery.py`. Status updates leave through `updates.py`, and `host.py` lists what the core asks of the machine.
docs/internals/agent.md is the guide.
"""
