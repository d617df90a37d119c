"""What an agent does to its machine. Begin with `host`, which carries out the calls of the agent's core.

`launch` turns a launch into a plan, and the `supervisor` process runs it, after the `provisioner` process has fetched
its files and its image. `isolation` and `disk` hold tasks to their limits. `sandboxes` has their directories.
"""
