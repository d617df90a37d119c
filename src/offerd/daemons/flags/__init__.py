"""A daemon's flags, as Mesos takes them.

`common` declares the flags that master and agent share, and shows how to add one. `unsupported` lists the flags of
Mesos that offerd lacks. `sources` finds each flag's text on the command line, in the environment and, with `packages`,
in `--flags_dir`. `loader` parses those texts.
"""
