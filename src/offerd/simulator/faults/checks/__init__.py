"""What must hold after every step of a fault run.

`oracle` checks tasks and their updates, `durability` acknowledged changes, and `accounting` the master's records.
"""
