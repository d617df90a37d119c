"""Mesos's checks, in Mesos's order. Each raises `InvalidError`, and changes nothing."""
