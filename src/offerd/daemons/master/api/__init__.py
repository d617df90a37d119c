"""The master's HTTP APIs: `scheduler` and `operator` for v1, and `endpoints` for Mesos's older paths.

`listings`, `sandbox` and `dashboard` serve most paths under /offerd/. Every path and call needs a rule in
`daemons.master.access`.
"""
