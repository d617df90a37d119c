"""The master's core. It decides, and acts only through the services that it is given.

`state` has all that the master knows, and the other modules are functions of it. Begin with `dispatch`, which says
which function handles each call and message, and with docs/internals/master.md.
"""
