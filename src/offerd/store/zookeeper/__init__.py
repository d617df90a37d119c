"""Election and the replicated registry. Only `address` may be imported before a zk:// URL is met: kazoo is slow."""
