"""How callers prove who they are.

`http_authenticator` handles HTTP requests, with `executor_tokens` for executors. `cram_md5` handles libprocess peers,
with `driver_tokens` for Apache's scheduler driver. `offerd.daemons.access` decides what each caller may do.
"""
