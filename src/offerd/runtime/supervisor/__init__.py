"""The supervisor: one small process that starts all of an agent's tasks and executors, and is their parent.

Only a parent learns how a process ended, so the parent has to outlive the agent. This package imports the standard
library alone, which keeps forks cheap. Begin with `protocol` (what the agent asks), `startup` (the supervisor, the
reaper and the holder), `server` (the main loop) and `processes.table` (the life of a task's process).
"""
