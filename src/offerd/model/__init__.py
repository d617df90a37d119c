"""The values that every core computes with, and the services that cores are given."""

MESOS_VERSION = "1.11.0"  # What offerd reports wherever Mesos reports its version.
