"""The largest bodies that a daemon takes. They are here, and not in `net`, so that a client imports no server."""

MAX_BODY_BYTES = 2 << 20
MAX_TASK_CALL_BYTES = 16 << 20  # Schedulers and executors pass data to each other.
