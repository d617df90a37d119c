"""How the library reaches a cluster. Begin with `master`, which makes calls to the leading master.

`config` reads the user's settings, and `login` picks the credentials for one cluster from them. `leader` finds the
leading master, and `http` sends requests. `agents` adds the tokens that agents ask for. `call_limits` keeps a
scheduler's calls small enough for the master.
"""
