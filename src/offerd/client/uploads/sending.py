"""Sending uploads to the master, which keeps each for as long as its sender, or a job, says that it is needed."""

import logging
from collections.abc import Collection
from typing import TypeVar

import msgspec
from yarl import URL

from offerd.client.connection.http import JSON
from offerd.client.connection.master import MasterConnection, decode_answer
from offerd.client.uploads.upload import Upload
from offerd.model.errors import ConflictError
from offerd.model.uploads import PIECE_BYTES, Keep, Kept, Received

log = logging.getLogger(__name__)

T = TypeVar("T")

_BYTES = {"Content-Type": "application/octet-stream"}


async def send_uploads(master: MasterConnection, uploads: Collection[Upload], *, is_for_jobs: bool = False) -> float:
    """Send those that the master lacks. Returns the seconds after which to do so again, if they are still needed."""
    await master.require_offerd("takes no uploads. Bring the files with --fetch.")
    by_digest = {it.digest: it for it in sorted(uploads, key=lambda it: it.size)}
    keep = msgspec.json.encode(Keep(list(by_digest), is_for_jobs))
    while (kept := await _post(master, Kept, "keep", keep, JSON)).missing:
        for digest in kept.missing:
            await _send(master, by_digest[digest])
    if kept.lacks_copies:
        log.warning("No other master has copied the upload yet, so it is lost if the leader's disk is. See their logs.")
    return kept.renew_seconds


async def _send(master: MasterConnection, upload: Upload) -> None:
    if not upload.size:
        raise ConflictError(
            f"The master has no upload {upload.digest} of yours. It removes one that no job needs any more. "
            "Submit the job again from its folder."
        )
    offset = 0
    while offset < upload.size:
        piece = upload.read(offset, PIECE_BYTES)
        posting = _post(master, Received, "piece", piece, _BYTES, digest=upload.digest, size=upload.size, offset=offset)
        offset = (await posting).offset


async def _post(
    master: MasterConnection, kind: type[T], name: str, body: bytes, headers: dict[str, str], **query: str | int
) -> T:
    async def ask(leader: URL) -> T:
        url = leader.with_path(f"/offerd/uploads/{name}").with_query(query)
        return decode_answer(url, await master.http.fetch(url, body, headers), kind)

    return await master.ask_leader(ask)
