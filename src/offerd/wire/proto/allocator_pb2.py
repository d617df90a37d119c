# Written by scripts/generate_protos.py from allocator.proto. Do not edit.
from offerd.wire.proto import mesos_pb2, pool

pool.define(globals(), b'\n!offerd/wire/proto/allocator.proto\x12\x12mesos.v1.allocator\x1a\x1dofferd/wire/proto/mesos.proto"\xd7\x01\n\x12InverseOfferStatus\x12=\n\x06status\x18\x01 \x02(\x0e2-.mesos.v1.allocator.InverseOfferStatus.Status\x12+\n\x0cframework_id\x18\x02 \x02(\x0b2\x15.mesos.v1.FrameworkID\x12%\n\ttimestamp\x18\x03 \x02(\x0b2\x12.mesos.v1.TimeInfo".\n\x06Status\x12\x0b\n\x07UNKNOWN\x10\x01\x12\n\n\x06ACCEPT\x10\x02\x12\x0b\n\x07DECLINE\x10\x03')
