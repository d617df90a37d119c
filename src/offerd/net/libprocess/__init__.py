"""libprocess, Mesos's protocol of one-way messages.

Begin with `transport`. `link` is one outbound connection. `sender_bindings` and `ordering` decide which inbound
connection may speak for a sender.
"""
