"""Reads of the agent's state. All but the metrics go through `restricted.py`, which applies the ACLs."""
