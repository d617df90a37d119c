"""`offerd import --check`, which lists what offerd would refuse or treat otherwise in a Mesos cluster.

`command` reads the cluster and prints. `settings` and `work` judge what was read, with the daemons' own checks.
"""
