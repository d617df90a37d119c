"""Real daemons under real faults, in network namespaces. `scripts/fault-run` starts it."""
