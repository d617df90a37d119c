"""What the master stores. It learns everything else again from the agents and frameworks that return.

Begin with `Registry` in `tables`. `transfer` converts to and from Mesos's `Registry` message.
"""
