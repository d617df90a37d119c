"""The shells of the master and the agent: flags, wiring and API edges."""
