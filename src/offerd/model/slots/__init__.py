"""Slots: a slot is the resources that one task needs. The allocator, the client and the simulator share this code.

`fitting` takes slots out of one agent's resources. `placement` counts slots over many agents, and says why a request
can never fit. `queues` groups waiting jobs by the shape of their slots. `series` has the rules for tasks that take
turns on one slot.
"""
