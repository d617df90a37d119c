"""A framework chooses its tasks' grace periods. Where another framework waits for their resources, there is a limit."""

MAX_EVICTION_SECONDS = 60.0
