"""Brings a command's URIs into its sandbox, by Mesos's rules."""

import contextlib
import os
from typing import BinaryIO

from offerd.runtime.prelude import fetch_cache, sources
from offerd.runtime.prelude.archives import Destination, extractor_for
from offerd.runtime.prelude.identity import acting_as
from offerd.runtime.prelude.orders import FETCH_FAILURE, Order, PreludeError, Uri
from offerd.runtime.supervisor.linux import opened


def fetch_all(order: Order) -> None:
    with opened(order.sandbox) as sandbox:
        destination = Destination(sandbox, order.volumes)
        for uri in order.uris:
            try:
                _fetch(order, uri, destination)
            except Exception as error:  # Every format and every plug-in of fsspec has errors of its own.
                cause = str(error).replace(uri.value, sources.shown(uri.value)) or type(error).__name__
                raise PreludeError(f"{FETCH_FAILURE} '{sources.shown(uri.value)}': {cause}") from error


def _fetch(order: Order, uri: Uri, destination: Destination) -> None:
    value = uri.value.strip()
    if not (name := uri.output_file or sources.name_of(value)):
        raise PreludeError("the URI does not end in a file's name; set output_file")
    mode = 0o755 if uri.executable else 0o644
    extract = extractor_for(name) if uri.extract and not uri.executable else None
    with contextlib.ExitStack() as files:
        with contextlib.ExitStack() as locked:
            uid = order.user[0] if order.user else os.geteuid()
            entry = locked.enter_context(fetch_cache.entry(order.fetch, uid, value)) if uri.cache else None
            cached = entry and entry.open()
            file = files.enter_context(cached or _download(order, value, destination, name, mode))
            if entry and not cached:
                entry.store(file)
        with acting_as(order.user):
            if extract:
                if entry and not cached:  # A cached archive is not left in the sandbox.
                    destination.remove(name)
                extract(file, name, destination)
            elif cached:
                destination.write(name, file, mode)


def _download(order: Order, uri: str, destination: Destination, name: str, mode: int) -> BinaryIO:
    source = sources.source_of(uri, order.fetch)
    with acting_as(order.user):
        file = destination.create(name, mode)
        file.writelines(sources.unless_stalled(source(), order.fetch.stall_timeout))
        file.seek(0)
    return file
