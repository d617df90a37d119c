"""Packing a folder or a requirements file, and sending it to the master. Begin with `upload`."""
