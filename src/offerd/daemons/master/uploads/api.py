"""/offerd/uploads/*, to which users send uploads, and the message with which agents read them.

No route gives a user an upload, not even her own. An agent is given only those of the frameworks that it runs.
"""

import math
from functools import partial
from typing import Annotated

import msgspec

from offerd.daemons.access import Rule
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.jobs.process import JobsProcess
from offerd.daemons.master.uploads.catalog import Catalog
from offerd.daemons.master.uploads.copies import Copier, serve_copies
from offerd.daemons.master.uploads.files import StoredUpload, UploadFiles
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.model.access.evaluator import Permits
from offerd.model.errors import InvalidError, OfferdError, UnavailableError
from offerd.model.uploads import MAX_ARCHIVE_BYTES, PIECE_BYTES, Keep, Kept, Received, UploadsOfJobs, is_digest
from offerd.net.callers import Realm
from offerd.net.http import Request, Response, json_response
from offerd.net.libprocess.transport import by_full_name
from offerd.net.server.router import POST
from offerd.store.group_commit import GroupedStore
from offerd.wire import codec, ids
from offerd.wire.proto.internal_pb2 import ReadUploadMessage, UploadPieceMessage

# For how long an agent is told to keep asking. A scheduler may launch a task just before it sends the task's upload.
UNKNOWN_SECONDS, RECOVERY_SECONDS = 10.0, 120.0
MAX_BACKLOG_BYTES = 8 * PIECE_BYTES


class _Piece(msgspec.Struct):
    digest: str
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_ARCHIVE_BYTES)]
    offset: Annotated[int, msgspec.Meta(ge=0)]


def add_uploads(
    master: Master,
    shell: Shell,
    flags: MasterFlags,
    access: MasterAccess,
    jobs: JobsProcess | None,
    copier: Copier | None,
) -> None:
    files = UploadFiles(flags.work_dir)
    catalog = Catalog(shell.store, files, partial(_ask_jobs, jobs), flags.upload_quota, flags.upload_gc_delay)
    users, agents = _ForUsers(catalog, shell.store, copier, access), _ForAgents(master, shell, catalog, files, access)
    shell.router.add("/offerd/uploads/keep", users.keep, POST)
    shell.router.add("/offerd/uploads/piece", users.take_piece, POST)
    serve_copies(shell)
    shell.transport.handle(by_full_name({ReadUploadMessage: agents.on_read}))
    shell.run_for_term(catalog.keep_collecting())
    if copier:
        shell.run_for_term(copier.complete(catalog.recorded))


async def _ask_jobs(jobs: JobsProcess | None) -> UploadsOfJobs:
    if jobs is None:
        return UploadsOfJobs()
    reply = await jobs.call(False, "/uploads", b"{}", msgspec.json.encode(Permits(None).claims()))
    if reply.status != 200:
        raise UnavailableError(f"The jobs framework does not say which uploads it needs: {reply.body.decode()}")
    return msgspec.json.decode(reply.body, type=UploadsOfJobs)


def _owner(access: MasterAccess, principal: str | None) -> str:
    """Without credentials, a principal is only a name that a framework gives itself."""
    return principal if principal and access.credentials else ""


class _ForUsers:
    def __init__(self, catalog: Catalog, store: GroupedStore, copier: Copier | None, access: MasterAccess) -> None:
        self._catalog, self._store, self._copier, self._access = catalog, store, copier, access

    async def keep(self, request: Request) -> Response:
        owner = self._admit(request)
        try:
            call = msgspec.json.decode(request.body, type=Keep)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidError(f"Bad body: {error}") from None
        found = {digest: self._catalog.keep(owner, digest) for digest in call.digests}
        kept = Kept([digest for digest, it in found.items() if not it], self._catalog.renew_seconds)
        await self._store.durable()
        if call.is_for_jobs and self._copier and not kept.missing:
            kept.lacks_copies = not await self._copier.wait_for_copies([*filter(None, found.values())])
        return json_response(kept)

    async def take_piece(self, request: Request) -> Response:
        owner = self._admit(request)
        try:
            piece = msgspec.convert(request.query, _Piece, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidError(f"Bad query: {error}") from None
        if not is_digest(piece.digest):
            raise InvalidError("Bad query: 'digest' is 'sha256:' and 64 hexadecimal digits in lower case")
        offered = StoredUpload(owner, piece.digest, piece.size)
        return json_response(Received(await self._catalog.receive(offered, piece.offset, request.body)))

    def _admit(self, request: Request) -> str:
        self._access.authorize(request.caller, Rule(Realm.SCHEDULER))
        return _owner(self._access, request.caller.principal)


class _ForAgents:
    def __init__(
        self, master: Master, shell: Shell, catalog: Catalog, files: UploadFiles, access: MasterAccess
    ) -> None:
        self._master, self._catalog, self._files, self._access = master, catalog, files, access
        self._transport, self._in_background = shell.transport, shell.run_in_background

    def on_read(self, sender: str, body: bytes) -> None:
        """An agent repeats a question that gets no answer."""
        asked = codec.parse(ReadUploadMessage, body)
        if self._master.agents.at(sender) and self._transport.backlog(sender) < MAX_BACKLOG_BYTES:
            self._in_background(self._answer(sender, asked))

    async def _answer(self, sender: str, asked: ReadUploadMessage) -> None:
        try:
            answer = await self._read(sender, asked)
        except OfferdError as error:
            answer = UploadPieceMessage(error=str(error), patience_seconds=UNKNOWN_SECONDS)
        answer.number = asked.number
        self._transport.tell(sender, answer)

    async def _read(self, sender: str, asked: ReadUploadMessage) -> UploadPieceMessage:
        agent, framework_id = self._master.agents.at(sender), ids.encode(asked.framework_id.value)
        framework = self._master.frameworks.get(framework_id)
        if not (agent and framework and any(it == framework_id for it, _ in agent.tasks)):
            cause = "the master knows of no task of its framework on this agent"
            return UploadPieceMessage(error=cause, patience_seconds=RECOVERY_SECONDS)
        if not (entry := self._catalog.find(_owner(self._access, framework.info.principal), asked.digest)):
            cause = "the master has no such upload of this task's user; submit the work again from its folder"
            return UploadPieceMessage(error=cause, patience_seconds=UNKNOWN_SECONDS)
        if not self._catalog.is_whole(entry):  # A draft goes when its sender does.
            cause = "the master has lost it with its disk; submit the work again from its folder"
            return UploadPieceMessage(error=cause, patience_seconds=math.inf if entry.draft else RECOVERY_SECONDS)
        data = await self._files.read(entry.stored.name, min(asked.offset, entry.stored.size), PIECE_BYTES)
        return UploadPieceMessage(size=entry.stored.size, data=data)
