"""An executor on the library. A task's data says what it does."""

import asyncio
from pathlib import Path

import offerd


async def run(task):
    verb, _, rest = task.data.decode().partition(" ")
    if verb == "raise":
        raise ValueError(rest)
    if verb == "text":
        return rest
    if verb == "await":
        while not Path(rest).exists():
            await asyncio.sleep(0.02)
        task.report("almost", data=b"90%")
        Path(f"{rest}.seen").touch()
    if verb == "stay":
        task.report(healthy=True)
        await asyncio.Event().wait()
    return f"{rest} {task.labels} {len(task.ports)}".encode()


asyncio.run(offerd.Executor(run, on_message=bytes.upper).serve())
