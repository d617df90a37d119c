"""Usage: python -m offerd.runtime.provisioner SCRATCH_DIRECTORY"""

import os
import sys
from pathlib import Path

import msgspec

from offerd.runtime.provisioner.request import HOST_VARIANT, REQUEST_FILE, ProvisionError, ProvisionRequest
from offerd.runtime.supervisor.protocol import ERROR_FILE

MAX_ERROR_LENGTH = 2000


def provision(scratch: Path) -> None:
    request = msgspec.json.decode((scratch / REQUEST_FILE).read_bytes(), type=ProvisionRequest)
    if request.uris:
        from offerd.runtime.provisioner.fetcher import fetch

        fetch.fetch_all(request)
    if request.secrets:
        from offerd.runtime.provisioner import secrets

        secrets.provide(request, request.secrets, scratch)
    if request.mount_paths:
        from offerd.runtime.provisioner import mount_paths

        mount_paths.make(request.mount_paths, request.user)
    if request.environment and not request.environment.is_for_images:
        from offerd.runtime.provisioner import environments

        environments.provide(request, request.environment, HOST_VARIANT, request.environment.variables)
    if request.engine:
        from offerd.runtime.provisioner.images import runc

        runc.start(request, request.engine, scratch)


def main(scratch: Path) -> int:
    os.umask(0o022)
    with (scratch / ERROR_FILE).open("w", errors="replace") as errors:
        try:
            provision(scratch)
        except (ProvisionError, OSError) as error:
            errors.write(" ".join(str(error).split())[:MAX_ERROR_LENGTH])
            return 1
    return 0


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1])))  # The task counts as started only now, and tidying up takes Python 10 ms.
