"""What a principal may do and see: begin with `evaluator`.

It decides from `credentials` and `acls`, which are files, and from the registry's `users`, whose `rights` are a table.
`privileges` checks their containers. `role_visibility` and `redaction` filter what a reader is shown, `rate_limits`
slows frameworks down, and `audit` records who did what. `agent_logins` has the messages for tokens and invitations.
`offerd.net.auth` finds out who a caller is.
"""
