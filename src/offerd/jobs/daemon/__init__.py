"""The shell of the jobs framework: a child of the leading master, which gives the core a store and subscriptions.

Begin with `main`. `calls` answers what the master passes on, `links` subscribes to the master, and `storage` opens the
store.
"""
