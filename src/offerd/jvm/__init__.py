"""Mesos's Java drivers without libmesos. Begin with `classpath`, which builds the classes in `java/` into a jar.

Each driver starts `python -m offerd.jvm`, and exchanges protobuf bytes with it over a `channel`. In that child,
`scheduler` and `executor` speak the v1 API through the library. Mesos's v0 and v1 messages have the same encoding.
`state` keeps a framework's variables in ZooKeeper.
"""
