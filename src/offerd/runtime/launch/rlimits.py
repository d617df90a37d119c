"""The limits that the kernel sets on each process of a task."""

import resource
from collections.abc import Iterator

from offerd.agent.host import HostError
from offerd.wire.proto import mesos_pb2 as pb

RLIMITS = {name.removeprefix("RLIMIT_"): number for name, number in vars(resource).items() if "RLIMIT_" in name}
RLIMITS["LOCKS"] = 10  # Python has no name for it.
RLIMIT_NAMES = {number: name for name, number in RLIMITS.items() if name != "OFILE"}  # OFILE is BSD's name for NOFILE.


def rlimits_of(container: pb.ContainerInfo) -> Iterator[tuple[int, int, int]]:
    for limit in container.rlimit_info.rlimits:
        name = limit.Type.Name(limit.type)
        if not limit.type or limit.HasField("soft") != limit.HasField("hard") or limit.soft > limit.hard:
            raise HostError(f"the rlimit {name} needs a known type, and a soft value up to its hard one or neither")
        soft, hard = (it if limit.HasField("soft") and it < 1 << 63 else -1 for it in (limit.soft, limit.hard))
        yield RLIMITS[name.removeprefix("RLMT_")], soft, hard
