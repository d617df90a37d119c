"""The master's HTTP APIs: `scheduler` and `operator` for v1, and `endpoints` for Mesos's older paths.

The other modules serve the paths under /offerd/, and `handling` has what the handlers share.
Every path and call needs a rule in `daemons.master.access`.
"""
