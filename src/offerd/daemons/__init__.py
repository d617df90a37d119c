"""The master and the agent as processes: their flags, their APIs, and the wiring of each core to the world.

`master/` and `agent/` each begin at their `main`. The rest is what they share: begin with `shell`.
"""
