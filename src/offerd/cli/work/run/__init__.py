"""`offerd run`. `command` has its options, `job` runs the job, and `output` shows what the tasks print."""
