"""The schema. The `_pb2` modules and their stubs are written by scripts/generate_protos.py.

`pool` makes their classes.
"""
