"""Services, whose instances are kept running. `rollout` decides what to start and stop, and `service` does it.

`launcher` places the instances of one version, and `catalog` has all services and follows the agents for them.
"""
