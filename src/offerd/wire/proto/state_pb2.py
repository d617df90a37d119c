# Written by scripts/generate_protos.py from state.proto. Do not edit.
from offerd.wire.proto import pool

pool.define(globals(), b'\n\x1dofferd/wire/proto/state.proto\x12\x14mesos.internal.state"2\n\x05Entry\x12\x0c\n\x04name\x18\x01 \x02(\t\x12\x0c\n\x04uuid\x18\x02 \x02(\x0c\x12\r\n\x05value\x18\x03 \x02(\x0c')
