"""The master's side of the jobs framework: `process` keeps it running, and `channel` has what the two say.

The framework itself is `offerd.jobs`, which the master never imports. `api.jobs` passes callers' requests on to it.
"""
