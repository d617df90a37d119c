"""The master daemon: its flags, and the edges between the network and its core."""
