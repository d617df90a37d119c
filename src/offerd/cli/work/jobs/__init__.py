"""The commands for what the jobs framework keeps: `batch` jobs, `services`, `schedules`, and `apply` for their files.

`common` has what they share.
"""
