"""Jobs that run to an end. `queue` has them all, `job` runs one, and `schedules` submits the runs of definitions."""
