"""The real supervisor, whose writes fail as the file `faults` in its directory says: ERRNO FIRST COUNT.

Each write, in whichever process, adds a byte to the file `writes`, which numbers them.
"""

import os
import stat
import sys
from pathlib import Path

DIRECTORY = Path(sys.argv[1])
write = os.write


def fail_in_turn(name, is_write=lambda *_: True):
    def faulty(*arguments, **options):
        if is_write(*arguments) and (DIRECTORY / "faults").exists():
            number, first, count = map(int, (DIRECTORY / "faults").read_text().split())
            with (DIRECTORY / "writes").open("ab", buffering=0) as writes:
                writes.write(b".")
                is_due = first <= writes.tell() < first + count
            if is_due:
                if name == "write" and arguments[1][:1] == b"\n":  # The journal is left with half a line.
                    write(arguments[0], arguments[1][:20])
                raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    real = getattr(os, name)
    setattr(os, name, faulty)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3] / "src"))
    from offerd.runtime.supervisor.startup import serve

    for call in ("splice", "mkfifo", "mkdir", "rename", "fchown", "fchmod"):
        fail_in_turn(call)
    fail_in_turn("open", lambda _, flags, *__: flags & os.O_CREAT)
    fail_in_turn("write", lambda descriptor, _: stat.S_ISREG(os.fstat(descriptor).st_mode))
    serve(DIRECTORY, int(sys.argv[2]), sys.argv[3])
