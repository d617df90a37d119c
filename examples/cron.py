"""A cron scheduler that handles offers itself. Like Chronos, it uses its role's reserved resources before others.

The scheduler asks for offers only while a command is due, and a command never runs beside its own last run.

python cron.py --every 60 'date' --every 3600 'df -h'
"""

import argparse
import asyncio
import contextlib
import time

import offerd


async def launch(scheduler: offerd.Scheduler, line: str) -> offerd.Job:
    async for offer in scheduler.offers():
        if portion := offer.take(cpus=1, mem=128, prefer="reserved"):
            print(f"{line}: starts on {offer.agent.hostname}, with {portion.reserved.get('cpus', 0):g} reserved cpus")
            return portion.launch(offerd.Command(["sh", "-c", line], name=line))
    raise RuntimeError("The scheduler has been closed.")


async def repeat(scheduler: offerd.Scheduler, seconds: float, line: str) -> None:
    while True:
        await asyncio.sleep(seconds - time.time() % seconds)
        [task] = await (await launch(scheduler, line)).wait()
        print(f"{line}: {task.message}", flush=True)


async def main(role: str, every: list[tuple[str, str]]) -> None:
    async with offerd.Scheduler(role=role) as scheduler:
        await asyncio.gather(*(repeat(scheduler, float(seconds), line) for seconds, line in every))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--role", default="cron")
    parser.add_argument("--every", nargs=2, action="append", required=True, metavar=("SECONDS", "COMMAND"))
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(**vars(parser.parse_args())))
