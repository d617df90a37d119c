"""The real cores on virtual time. `clock`, `store` and `network` are the services that they run on.

`faults` builds a whole cluster from those, and tries to break it: see `docs/internals/fault-simulator.md`.
"""
