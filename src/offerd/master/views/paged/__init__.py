"""The JSON under /offerd/ that the dashboard and the command line read: a page at a time, whatever the cluster's size.

Each list is `Pieces`, and so is made over as many turns of the event loop as it needs.
"""
