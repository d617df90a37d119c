"""Sandboxes and persistent volumes: making, reading and collecting them. Begin with `directories`."""
