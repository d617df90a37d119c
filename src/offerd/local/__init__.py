"""A local cluster: a master and agents on this machine, for `offerd local`, `offerd run --local` and `offerd.testing`.

Begin with `cluster`, which starts and controls a `launcher` process. That process is the parent of the daemons.
"""

MAX_AGENTS = 64
