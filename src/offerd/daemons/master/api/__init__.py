"""The master's HTTP APIs: `scheduler` and `operator` for v1, and `endpoints` for Mesos's older paths.

`listings`, `sandbox`, `kill` and `dashboard` serve the paths under /offerd/. Every path and call needs a rule in
`daemons.master.access`.
"""
