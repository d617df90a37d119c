"""Copying a file or a folder out of a task's sandbox."""

import contextlib
import os
from pathlib import Path, PurePosixPath

from yarl import URL

from offerd.archive import Unpacker
from offerd.client.connection.http import Http
from offerd.model.errors import InvalidError, NotFoundError, UnsupportedError
from offerd.model.phrases import NO_ENDPOINT
from offerd.model.uploads import FOLDER
from offerd.net.client import ClientResponse


async def copy_out(http: Http, agent_url: str, sandbox: str, path: str, target: Path) -> list[tuple[str, str]]:
    """Make `target` a copy of `path`, or add to the folder that it is. Returns what the agent could not read, and why.

    A relative path is looked for in the task's upload, and then in its sandbox. An absolute one leads from the sandbox.
    Neither `target` nor its parent is followed if it is a link, since an earlier copy may have made that.
    """
    inside = PurePosixPath(path.lstrip("/"))
    for place in [inside] if path.startswith("/") else [FOLDER / inside, inside]:
        url = URL(agent_url).with_path("/offerd/archive").with_query(path=f"{sandbox}/{place}")
        try:
            async with http.open(url, None, {}) as response:
                return await _unpack(response, target)
        except NotFoundError as error:
            if NO_ENDPOINT in str(error):
                raise UnsupportedError("Its agent is of a version of offerd that cannot copy. Upgrade it.") from None
    raise NotFoundError(f"Its sandbox has no {path or '.'!r}, or has been cleaned up.")


async def _unpack(response: ClientResponse, target: Path) -> list[tuple[str, str]]:
    try:
        with contextlib.ExitStack() as cleanup:
            target.parent.mkdir(parents=True, exist_ok=True)
            cleanup.callback(os.close, folder := os.open(target.parent, os.O_DIRECTORY | os.O_NOFOLLOW))
            unpacker = Unpacker(folder, os.fsencode(target.name or "."), overwrites=True)
            cleanup.callback(unpacker.close)
            async for piece in response.chunks():
                unpacker.feed(piece)
            unpacker.finish()
    except OSError as error:
        raise InvalidError(
            f"Cannot write {target.parent / (error.filename or target.name)}: {error.strerror}."
        ) from None
    except InvalidError as error:
        raise InvalidError(f"Cannot copy to {target}: {error}.") from None
    return unpacker.left_out
