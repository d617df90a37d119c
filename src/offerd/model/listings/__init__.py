"""The listings of tasks, agents, frameworks and roles, which the master serves under /offerd/ and the client reads.

`records` is their schema, and imports no protobuf. `query` is what a reader may ask of a listing. `from_messages` makes
records from protobuf messages, and `reservations` from an agent's resources. The client answers the same queries itself
when the master is Apache Mesos. `jobs` has the records of the jobs framework.
"""
