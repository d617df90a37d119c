"""A daemon's flags, as Mesos takes them.

`common` declares the flags that master and agent share, and shows how to add one. `loader` fills them from the command
line, the environment and `--flags_dir`.
"""
