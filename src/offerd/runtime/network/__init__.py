"""Gives containers networks of their own, by running CNI plug-ins. Begin with `manager`.

`options` reads what a container asks for, and `configs` finds the plug-ins for it. `attachments` runs them on a
`namespace`, and keeps a record from which any later process can undo their work.
"""
