"""Which uploads the stored settings name. The master asks before it removes any."""

from collections.abc import Iterator

import msgspec

from offerd.jobs.access import Caller
from offerd.jobs.core import JobsCore
from offerd.jobs.state.stored import Owner
from offerd.model.uploads import DIGEST_PREFIX, UploadsOfJobs
from offerd.wire.steps import Steps

_MARK = DIGEST_PREFIX.encode()


class _Named(msgspec.Struct):
    """Only these two are read, so that settings which this release refuses keep their uploads too."""

    upload: object = ""
    requirements: object = ""


def uploads_of_jobs(core: JobsCore, caller: Caller) -> Steps[UploadsOfJobs]:
    found = UploadsOfJobs()
    for owner, settings, has_ended in _stored_settings(core):
        if _MARK in settings and caller.may_see_settings(owner):
            named = msgspec.json.decode(settings, type=_Named)
            keys = ((owner.principal or "", str(it)) for it in (named.upload, named.requirements) if it)
            (found.of_ended if has_ended else found.needed).update(keys)
        yield None
    return found


def _stored_settings(core: JobsCore) -> Iterator[tuple[Owner, bytes, bool]]:
    """With whether their job has ended. Definitions come first, since one that is removed meanwhile may leave a run."""
    frameworks, queue = core.state.frameworks, core.queue
    for owner, settings in [(frameworks[it.framework].owner, it.settings) for it in core.lasting_settings()]:
        yield owner, bytes(settings), False
    for job in list(queue.by_id.values()):
        if job.id in queue.by_id:
            yield queue.owner_of(job), queue.encoded_settings_of(job), job.ended is not None
