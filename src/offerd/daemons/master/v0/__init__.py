"""The libprocess side of the master: v0 schedulers, and the authentication of every sender of messages.

Begin with `schedulers`, which turns messages into v1 calls. `stream` turns v1 events into messages, and `senders`
decides whose messages are accepted.
"""
