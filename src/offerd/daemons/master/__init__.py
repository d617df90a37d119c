"""The master daemon: its flags, and the code between the network and the master's core.

Begin with `main`, which wires them together. `api` has the HTTP endpoints, `v0` the libprocess protocol, and `election`
what a master does with --zk. `jobs` runs the jobs framework, and `uploads` keeps the folders that users send.
"""
