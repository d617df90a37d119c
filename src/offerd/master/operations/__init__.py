"""Offer operations on reservations and volumes. Begin with `applying`.

`status_updates` passes their results on, and `pending` stores an operator's operations until the agent confirms them.
"""
