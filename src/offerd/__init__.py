"""A cluster manager that takes the place of Apache Mesos."""

__version__ = "0.1.0"
