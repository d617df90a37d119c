"""What a principal may do and see: `credentials`, `acls` and `rate_limits`.

`role_visibility` and `redaction` filter what a reader is shown. `offerd.net.auth` finds out who a caller is.
"""
