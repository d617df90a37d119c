"""The libprocess side of the master: v0 schedulers, and the authentication of every sender of messages.

Begin with `wiring`. `schedulers` turns messages into v1 calls, and `stream` turns v1 events into messages.
"""
