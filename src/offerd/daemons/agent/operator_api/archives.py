"""/offerd/archive: a file or a whole folder of a sandbox, with modes and links, for `offerd cp`."""

import os
from collections.abc import Iterator

from offerd.archive import read_tree
from offerd.net.http import Request, Response, parameter
from offerd.runtime.sandboxes.files import SandboxFiles
from offerd.runtime.supervisor.system.linux import opened


def serve_archive(files: SandboxFiles, request: Request) -> Response:
    path = files.anchored_path(parameter(request.query, "path"))
    *parents, name = path if path[1:] else [*path, "."]

    def pieces() -> Iterator[bytes]:
        with opened(parents) as folder:
            yield from read_tree(folder, os.fsencode(name))

    return Response(200, pieces(), "application/octet-stream")
