"""Gives a task its copy of an upload, and its Python environment. Begin with `staging`."""
