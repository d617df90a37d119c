"""The commands that start a cluster, secure it, copy its registry, and set up a shell."""
