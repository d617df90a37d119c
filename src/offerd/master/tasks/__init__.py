"""Tasks after their launch: status updates, kills and reconciliation.

Begin with `updates`. Only `accounting` adds a task to the master's records, changes it, or removes it.
"""
