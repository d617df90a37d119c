"""The master's HTTP APIs: `scheduler` and `operator` for v1, and `endpoints` for Mesos's older paths.

`dashboard` and `sandbox` serve most paths under /offerd/. Every path and call needs a rule in `daemons.master.access`.
"""
