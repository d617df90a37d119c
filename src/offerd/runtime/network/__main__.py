"""Detaches all containers of an agent. Usage: python -m offerd.runtime.network WORK_DIR/networks

The supervisor runs this before it exits, when neither an agent nor a task is left.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from offerd.model.errors import OfferdError
from offerd.runtime.network import attachments, cni


def _detach(directory: Path) -> bool:
    try:
        attachments.detach(directory)
    except (OfferdError, OSError) as error:
        print(f"Cannot remove the network of the container {directory.name}: {error}", file=sys.stderr)
        return False
    return True


if __name__ == "__main__":
    with ThreadPoolExecutor(cni.RUNS_AT_ONCE) as threads:
        sys.exit(not all(list(threads.map(_detach, attachments.directories(Path(sys.argv[1]))))))
