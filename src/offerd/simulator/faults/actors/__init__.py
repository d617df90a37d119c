"""The members of a simulated cluster.

`master` and `machine` wrap the real cores, and `host` is what an agent's core runs on. `framework`, `executor` and
`operator` are users, who act at random through the APIs. `launches` and `reservations` make up their operations.
"""
