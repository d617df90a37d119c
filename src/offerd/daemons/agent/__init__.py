"""`offerd agent`: the flags, the wiring and the HTTP edges around the core of the agent."""
