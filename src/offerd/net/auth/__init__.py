"""How callers prove who they are.

`http_authenticator` handles HTTP requests, with `executor_tokens` for executors, `sessions` for the dashboard, and
`login_tokens` for those whom a master vouches for. `cram_md5` handles libprocess peers, with `driver_tokens` for
Apache's scheduler driver. `certificates` is the cluster's CA. `offerd.daemons.access` decides what each caller may do.
"""
