"""The input of a simulation. Begin with `reader`.

`policy` has the agents, roles and flags. The load is described (`workloads`), recorded (`traces`), or taken from a
running cluster (`live`). `section` and `values` read the TOML, and give errors that name the key.
"""
