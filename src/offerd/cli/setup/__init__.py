"""The commands that start a cluster, secure it, look after its users, copy its registry, and set up a shell."""
