"""Leader election, and the registry that masters share, on ZooKeeper.

`session` wraps kazoo. `detector` finds the leader, `election` becomes it, and `journal` stores the registry.
`local_copy` guards against a wiped ZooKeeper, and `copying` keeps it up to date. kazoo is slow to import, so only
`address` and `local_copy` are imported before a zk:// URL is met.
"""
