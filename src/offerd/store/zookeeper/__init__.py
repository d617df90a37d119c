"""Leader election, and the registry that masters share, on ZooKeeper.

`session` wraps kazoo. `detector` finds the leader, `election` becomes it, `journal` stores the registry, and
`local_copy` guards against a wiped ZooKeeper. kazoo is slow to import, so only `address` is imported before a zk:// URL
is met.
"""
