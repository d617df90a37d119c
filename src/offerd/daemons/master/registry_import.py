"""Filling a master's registry while no master runs on it."""

from pathlib import Path

from offerd.daemons.master.main import REGISTRY_FILE
from offerd.daemons.shell import claim_work_dir
from offerd.master.registry import Registry
from offerd.master.transfer import import_registry
from offerd.model.errors import ConflictError
from offerd.store.sqlite import open_store
from offerd.wire.proto import registry_pb2 as stored


async def fill_registry(work_dir: Path, whole: stored.Registry, replace: bool) -> None:
    with claim_work_dir(work_dir):
        async with open_store(work_dir / REGISTRY_FILE) as store:
            registry = Registry(store)
            if not registry.is_empty() and not replace:
                raise ConflictError(f"{work_dir} has a registry already. Add --replace to overwrite it.")
            import_registry(registry, whole)
