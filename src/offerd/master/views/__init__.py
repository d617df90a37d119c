"""The master's state as operators and their tools read it. Nothing here changes that state.

`operator` serves the v1 API, `legacy` Mesos's older endpoints, and `paged` the lists under /offerd/.
Large reads begin with a `snapshot`, and `restricted` hides what the ACLs forbid.
"""
