"""The real cores on virtual time.

`clock`, `store` and `network` are the virtual services that a core runs on. `faults` builds a whole cluster from them
and tries to break it (`python -m offerd.simulator`). `whatif` runs the allocator under a load (`offerd simulate`).
"""
