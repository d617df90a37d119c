"""The client of the jobs framework, which keeps jobs, services and schedules. Begin with `client`.

`connection` repeats calls through a failover, `logs` reads tasks' output, and `files/` reads what `offerd apply` takes.
"""
