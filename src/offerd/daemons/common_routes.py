"""The endpoints and operator calls that master and agent answer alike."""

import offerd
from offerd.daemons.shell import Shell
from offerd.model import MESOS_VERSION
from offerd.net.http import OK, json_response
from offerd.wire.proto import mesos_pb2 as pb

# Clients parse `version` as Mesos's, so ours has a key of its own.
VERSION_JSON = {
    "version": MESOS_VERSION,
    "offerd_version": offerd.__version__,
    "build_date": "",
    "build_time": 0.0,
    "build_user": "",
}


def add_common_routes(shell: Shell) -> None:
    shell.router.add("/health", lambda request: OK)
    shell.router.add("/version", lambda request: json_response(VERSION_JSON))
    shell.router.add("/flags", lambda request: json_response({"flags": shell.flags.as_strings()}))


def version_info() -> pb.VersionInfo:
    return pb.VersionInfo(version=MESOS_VERSION, build_date="", build_time=0, build_user="")


def flag_messages(shell: Shell) -> list[pb.Flag]:
    return [pb.Flag(name=name, value=value) for name, value in shell.flags.as_strings().items()]
