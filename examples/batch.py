"""A batch job: counts the primes below a limit in parts, tries failed parts again, and adds up their output.

python batch.py 1000000 --parts 8
"""

import argparse
import asyncio

import offerd

COUNT_PRIMES = """
import math, sys
numbers = range(*map(int, sys.argv[1:]))
print(sum(n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers))
"""


async def main(limit: int, parts: int) -> None:
    def command(slot: offerd.Slot) -> offerd.Command:
        start, stop = (limit * index // parts for index in (slot.index, slot.index + 1))
        return offerd.Command(["python3", "-c", COUNT_PRIMES, str(start), str(stop)], time_limit=600)

    async with offerd.Scheduler() as scheduler:
        job = scheduler.submit(offerd.Request(cpus=1, mem="128M", count=parts), command, retries=2)
        primes = 0
        async for task in job.updates():
            if task.succeeded:
                primes += int(await scheduler.read(task, "stdout"))
                print(f"Part {task.index} is done on {task.agent.hostname}.")
            elif task.ended and not task.is_retried:
                raise SystemExit(f"Part {task.index} has failed: {task.message}")
        print(f"There are {primes} primes below {limit}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limit", type=int)
    parser.add_argument("--parts", type=int, default=8)
    asyncio.run(main(**vars(parser.parse_args())))
