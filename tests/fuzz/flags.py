"""The flags of both daemons, as arguments and as variables."""

import contextlib
import re

from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags
from offerd.wire.proto import mesos_pb2 as pb

from .parsers import ITEMS, Parser

_VALUES = ["1", "0.5", "true", "5secs", "2GB", "a,b", "a=2", "1/2mins", "50%", "{}", "[]", "127.0.0.1:1", ""]
_VALUES += ["zk://u:p@a:1,b:2/c", '{"A":"b"}', '{"permissive":false,"run_tasks":[{"principals":{},"users":{}}]}']


class Flags(Parser):
    """Arguments are separated by NUL. Those that would have a file of this machine read are left out."""

    def run(self, data):
        text = data.decode(errors="surrogateescape")  # As Python gives a variable that is not UTF-8.
        if re.search(r"file://|flags.dir|[=\0]\s*/", text, re.IGNORECASE):
            return
        arguments = text.split("\0")
        variables = dict(it.partition("=")[::2] for it in arguments if it.startswith("MESOS_"))
        arguments = [it for it in arguments if not it.startswith("MESOS_")]
        for kind, needed in ((MasterFlags, {}), (AgentFlags, {"MESOS_MASTER": "127.0.0.1:1"})):
            with contextlib.suppress(FlagError):
                flags = load_flags(kind, arguments, {"MESOS_WORK_DIR": "/work", **needed, **variables})
                for name, value in flags.as_strings().items():
                    pb.Flag(name=name, value=value)

    def sample(self, random):
        declared = random.choice([MasterFlags, AgentFlags]).declared()
        name = random.choice(sorted(declared))
        value = random.choice([declared[name].default or "a", random.choice(_VALUES), random.choice(ITEMS)])
        forms = [f"--{name}={value}", f"--{name}\0{value}", f"MESOS_{name.upper()}={value}", f"--no-{name}"]
        return random.choices(forms, [8, 1, 2, 1])[0].encode()
