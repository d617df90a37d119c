"""What a daemon keeps on disk or in ZooKeeper.

Begin with `group_commit`, which gives a core its `Store`, and commits batches of writes to a backend: `sqlite`,
`padded` (SQLite for an agent whose disk may fill) or `zookeeper/`. `backup` writes a registry to one file,
`flag_files` reads the files that flags name, and `replacing` checks a file before it is replaced.
"""
