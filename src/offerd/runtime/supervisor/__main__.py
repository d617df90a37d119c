"""Usage: python -IS __main__.py DIRECTORY LISTENING_FD CGROUPS_HIERARCHY"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Without `site` the interpreter starts sooner and stays smaller, but does not find our package by itself.
    sys.path.append(str(Path(__file__).parents[3]))
    from offerd.runtime.supervisor.startup import serve

    serve(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
