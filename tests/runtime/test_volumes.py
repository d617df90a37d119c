import asyncio
import os
from functools import partial

import pytest

from offerd.agent.ports import Volume
from offerd.runtime.removal import Trash
from offerd.runtime.volumes import Volumes


@pytest.mark.parametrize(("root", "fills_disk"), [("", False), ("disk2", False), ("disk2", True)])
def test_volume_made_again_starts_empty(tmp_path, root, fills_disk):
    async def case():
        volumes, volume = Volumes(tmp_path, trash := Trash()), Volume("eng/db", "v1", root, fills_disk)
        volumes.change([volume], [])
        (volumes.path(volume) / "deep").mkdir()
        (volumes.path(volume) / "deep/data").touch()
        volumes.path(volume).chmod(0o500)
        volumes.change([], [volume])
        volumes.change([volume], [])
        assert list(volumes.path(volume).iterdir()) == []
        await trash.settled(60)

    asyncio.run(case())
    assert list(tmp_path.rglob("data")) == []


def test_strict_umask_leaves_the_way_to_a_volume_open(tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(0o077)))
    Volumes(tmp_path, Trash()).change([Volume("db", "v1", "", False)], [])
    path = tmp_path / "volumes/roles/db/v1"
    assert [it.stat().st_mode & 0o777 for it in (path, *path.parents[:3])] == [0o750, 0o755, 0o755, 0o755]
