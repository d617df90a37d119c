"""`offerd simulate`: what would happen to a load under a policy, by the real allocator on virtual time.

`scenario` reads the input into the types of `model`, `simulation` runs it, and `report` sums up and presents the run.
"""
