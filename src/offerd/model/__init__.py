"""The values that every core computes with, and the services that cores are given.

Begin with `services` and `resources/`. `access/` has ACLs, credentials and rate limits. Nothing here touches a socket,
a file or a clock.
"""

MESOS_VERSION = "1.11.0"  # What offerd reports wherever Mesos reports its version.
