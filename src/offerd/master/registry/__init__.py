"""What the master stores. It learns everything else again from the agents and frameworks that return.

Begin with `Registry` in `tables`. `removed_frameworks` and `usage_history` keep their tables small, and `transfer`
converts to and from Mesos's `Registry` message.
"""
