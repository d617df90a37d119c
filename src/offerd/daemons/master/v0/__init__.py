"""The libprocess side of the master: v0 schedulers, and the authentication of every sender of messages.

Begin with `schedulers`, which hands drivers' calls to the core. `translation` converts between v0 and v1, and
`senders` decides whose messages are accepted.
"""
