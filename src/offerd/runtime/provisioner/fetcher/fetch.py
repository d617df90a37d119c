"""Brings a command's URIs into its sandbox, by Mesos's rules."""

import contextlib
import os
import time
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO

from offerd.runtime.filesystem.trees import remove_tree
from offerd.runtime.provisioner.bounds import TooLargeError, acting_as, long_work, memory_limit, time_limit
from offerd.runtime.provisioner.fetcher import fetch_cache, sources
from offerd.runtime.provisioner.fetcher.archives import Destination, extractor_for
from offerd.runtime.provisioner.request import FETCH_FAILURE, ProvisionError, ProvisionRequest, Uri
from offerd.runtime.supervisor.protocol import MEGABYTE
from offerd.runtime.supervisor.system.linux import opened

MIN_MEMORY = 128 * MEGABYTE  # `xz -9` needs 65 MB to unpack, and the index of a zip file half a kilobyte a member.
MIN_PLUG_IN_MEMORY = 2048 * MEGABYTE  # The plug-in for HDFS starts a JVM.


def fetch_all(request: ProvisionRequest) -> None:
    timeout_message = f"the task's files took over {request.fetch.timeout:g} s (--fetcher_timeout)"
    ends_at = time.monotonic() + request.fetch.timeout
    with opened(request.working_directory, os.O_DIRECTORY) as sandbox, long_work(request):
        destination, before = Destination(sandbox, request.volumes, request.disk), set(os.listdir(sandbox))  # noqa: PTH208
        for uri in request.uris:
            try:
                with time_limit(max(ends_at - time.monotonic(), 1e-3), timeout_message):
                    _fetch(request, uri, destination)
            except Exception as error:  # Every format and every plug-in of fsspec has errors of its own.
                if isinstance(error, TooLargeError):
                    _remove_all_but(before, sandbox, request)
                cause = str(error).replace(uri.value, sources.shown(uri.value)) or type(error).__name__
                raise ProvisionError(f"{FETCH_FAILURE} '{sources.shown(uri.value)}': {cause}") from error


def _remove_all_but(kept: Container[str], sandbox: int, request: ProvisionRequest) -> None:
    """Remove what was fetched, or a failed task's sandbox would keep the space until it is collected."""
    with contextlib.suppress(OSError), os.scandir(sandbox) as entries:
        for entry in entries:
            if entry.name in kept:
                continue
            if entry.is_dir(follow_symlinks=False):
                remove_tree(Path(*request.working_directory, entry.name), within=request.sandbox[0])
            else:
                os.unlink(entry.name, dir_fd=sandbox)


def _fetch(request: ProvisionRequest, uri: Uri, destination: Destination) -> None:
    value = uri.value.strip()
    if not (name := uri.output_file or sources.name_of(value)):
        raise ProvisionError("the URI does not end in a file's name; set output_file")
    with acting_as(request.user):
        mode = 0o755 if uri.executable else sources.mode_of(value, request.fetch)
    extract = extractor_for(name) if uri.extract and not uri.executable else None
    with contextlib.ExitStack() as files:
        with contextlib.ExitStack() as locked:
            uid = request.user[0] if request.user else os.geteuid()
            entry = locked.enter_context(fetch_cache.entry(request.fetch, uid, value)) if uri.cache else None
            cached = entry and entry.open()
            file = files.enter_context(cached or _download(request, value, destination, name, mode))
            if entry and not cached:
                entry.store(file)
        with acting_as(request.user), memory_limit(max(request.mem, MIN_MEMORY)):
            if extract:
                if entry and not cached:  # A cached archive is not left in the sandbox.
                    destination.remove(name, os.fstat(file.fileno()).st_size)
                extract(file, name, destination)
            elif cached:
                destination.write(name, file, mode)


def _download(request: ProvisionRequest, uri: str, destination: Destination, name: str, mode: int) -> BinaryIO:
    source = sources.source_of(uri, request.fetch)
    memory = max(request.mem, MIN_MEMORY if sources.is_built_in(uri) else MIN_PLUG_IN_MEMORY)
    with acting_as(request.user), memory_limit(memory):
        file = destination.create(name, mode)
        destination.fill(file, sources.unless_stalled(source(), request.fetch.stall_timeout))
        file.seek(0)
    return file
