"""The JSON under /offerd/ that the dashboard and the command line read: a page at a time, whatever the cluster's size.

The rows are those of `model.listings`. Each list is made in steps, by the functions in `views.paging`.
"""
