"""Sandbox files over HTTP: `/files/*`, `/offerd/*`, and the calls LIST_FILES and READ_FILE."""

import asyncio
import codecs
import grp
import os
import pwd
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Annotated, Any, BinaryIO
from urllib.parse import quote

import msgspec

from offerd.daemons.agent.operator_api.process_io import OutputResponse
from offerd.daemons.common_routes import legacy_json
from offerd.model.errors import InvalidError
from offerd.net.callers import Caller
from offerd.net.http import Request, Response, Takeover, json_response
from offerd.runtime.sandboxes.files import SandboxFiles
from offerd.wire.proto import agent_pb2
from offerd.wire.proto import mesos_pb2 as pb

DOWNLOAD_PIECE_BYTES = 256 << 10
MAX_SANDBOXES_AT_ONCE = 1000
_UNSET = -1
_Paths = Annotated[list[str], msgspec.Meta(max_length=MAX_SANDBOXES_AT_ONCE)]


class FilesApi:
    def __init__(self, files: SandboxFiles) -> None:
        self._files = files

    def read_file(self, call: agent_pb2.Call.ReadFile) -> agent_pb2.Response.ReadFile:
        size, data = self._files.read(call.path, call.offset, call.length if call.HasField("length") else None)
        return agent_pb2.Response.ReadFile(size=size, data=data)

    def list_files(self, path: str) -> agent_pb2.Response.ListFiles:
        """List a directory. It may be large, so call this off the event loop."""
        user, group = _names(pwd.getpwuid), _names(grp.getgrgid)
        listing = agent_pb2.Response.ListFiles()
        for name, status in self._files.list(path):
            listing.file_infos.add(
                path=name,
                nlink=status.st_nlink,
                size=status.st_size,
                mtime=pb.TimeInfo(nanoseconds=max(0, min(status.st_mtime_ns, 2**63 - 1))),
                mode=status.st_mode,
                uid=user(status.st_uid),
                gid=group(status.st_gid),
            )
        return listing

    def read(self, request: Request) -> Response:
        """Serve /files/read. If the query has no offset, the answer's `offset` is the size of the file."""
        query = request.query
        offset, length = _number(query, "offset"), _number(query, "length")
        if offset is None:
            return legacy_json(request, {"offset": self._files.read(_path(query), 0, 0)[0], "data": ""})
        _, data = self._files.read(_path(query), offset, length)
        # A character that the end of the read cuts in two is left for the next read.
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(data) or data.decode(errors="replace")
        return legacy_json(request, {"offset": offset, "data": text})

    async def browse(self, request: Request) -> Response:
        def answer() -> Response:
            entries = [
                {name: getattr(info, name) for name in ("path", "nlink", "size", "uid", "gid")}
                | {"mtime": float(info.mtime.nanoseconds // 10**9), "mode": stat.filemode(info.mode)}
                for info in self.list_files(_path(request.query)).file_infos
            ]
            return legacy_json(request, entries)

        return await asyncio.to_thread(answer)

    def download(self, request: Request) -> Response:
        path = _path(request.query)
        disposition = f"attachment; filename={quote(path.rpartition('/')[2])}"
        pieces = _pieces(self._files.open(path))
        return Response(200, pieces, "application/octet-stream", {"Content-Disposition": disposition})

    def logs(self, request: Request) -> Response | Takeover:
        answer, sandbox = OutputResponse(request), self._files.anchored_path(_path(request.query))
        follows = request.query.get("follow") == "true"
        return answer.of_logs(sandbox, lambda: follows and self._files.is_live(sandbox))

    def log_sizes(self, admit: Callable[[Caller, list[str]], None], request: Request) -> Response:
        """Give the sizes of many logs at once, which saves a follower two reads for each task."""
        try:
            paths = msgspec.json.decode(request.body, type=_Paths)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidError(f"Expecting a JSON list of the paths of sandboxes: {error}") from None
        admit(request.caller, paths)
        return json_response([self._files.log_sizes(path) for path in paths])


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    """Read the file up to its size at the start, since a log that keeps growing would never end."""
    with file:
        left = os.fstat(file.fileno()).st_size
        while piece := file.read(min(left, DOWNLOAD_PIECE_BYTES)):
            left -= len(piece)
            yield piece


def _names(look_up: Callable[[int], Sequence[Any]]) -> Callable[[int], str]:
    @cache
    def name(number: int) -> str:
        try:
            return str(look_up(number)[0])
        except KeyError:
            return str(number)

    return name


def _path(query: dict[str, str]) -> str:
    if not query.get("path"):
        raise InvalidError("Expecting 'path=value' in query.")
    return query["path"]


def _number(query: dict[str, str], name: str) -> int | None:
    text = query.get(name, str(_UNSET))
    if not re.fullmatch(r"-1|[0-9]{1,19}", text):
        raise InvalidError(f"Failed to parse {name}: expected a number of bytes, or -1 for none.")
    return None if int(text) == _UNSET else int(text)
