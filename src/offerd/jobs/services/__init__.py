"""Services, whose instances are kept running. `rollout` decides what to start and stop, and `service` does it.

`versions` knows which version is wanted, and `launcher` places the instances of one. `homes` binds instances to agents,
and `catalog` has all services.
"""
