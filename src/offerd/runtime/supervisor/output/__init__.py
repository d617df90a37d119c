"""A task's output: the supervisor makes `pipes`, and the reaper's `copier` moves their contents into `logfiles`."""
