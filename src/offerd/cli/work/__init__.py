"""The commands that run and inspect work. `teardown` is in `frameworks`, and `jobs/` has those of the jobs framework.

`task_options` is what `run` and `submit` share, and `naming` what `logs` and `cp` do.
"""
