"""Mesos's checks of calls, in Mesos's order, and the ACLs' checks in `authorization`.

A check raises an `OfferdError` and changes none of the master's state. Begin with `check_task` in `tasks`.
"""
