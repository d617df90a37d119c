"""The processes that the agent runs: Mesos's three kinds of executor, checks, and the containers of its API.

Begin with `command_executor.py`, the simplest. `runs.py` has what the three kinds share.
"""
