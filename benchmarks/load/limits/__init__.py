"""The calls that limits.py sends (`cases`), and the timed master that it sends them to (`rig`)."""
