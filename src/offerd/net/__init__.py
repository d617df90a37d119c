"""HTTP and libprocess, on one port and one event loop. docs/internals/network.md follows a request through it.

`server/` accepts connections and answers requests, `libprocess/` carries messages between daemons, and `auth/` finds
out who is calling. They share the modules at this level, of which `http` (requests and responses) comes first.
"""
