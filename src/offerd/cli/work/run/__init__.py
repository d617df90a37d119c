"""`offerd run`. `command` has its options, `job` runs the job, `output` shows output, and `waiting` explains delays."""
