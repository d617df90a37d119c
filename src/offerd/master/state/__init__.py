"""All that the master knows, with no handlers.

Begin with `Master` in `master`. `records` has the agents, frameworks and tasks, and `lifecycle` their states.
"""
