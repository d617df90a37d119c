"""A daemon's HTTP server.

A request passes through `listener`, `reader`, `connection` and `router`. `bodies` and `event_streams` write the
responses, and `calls` has what the handlers of the v1 APIs share.
"""
