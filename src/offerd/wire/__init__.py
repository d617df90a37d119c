"""Mesos's messages, and the encodings that they travel in. Nothing here touches a socket.

Begin with `codec`, which turns a body in either encoding into checked protobuf bytes. `proto/` has the schema, `json/`
the JSON mapping, and `steps` the way to pause long work. `counting` limits a message's fields, and `text` mends its
strings. docs/internals/network.md is the guide.
"""
