"""A gang: tasks that start together or not at all, each on a host of its own, and find each other by their addresses.

Every member sends its number to the first, which prints the sum.

python gang.py --count 2
"""

import argparse
import asyncio

import offerd

MEMBER = """
import os, socket, time
rank, size = int(os.environ["OFFERD_TASK_INDEX"]), int(os.environ["OFFERD_TASK_COUNT"])
host, port = os.environ["OFFERD_GANG_ADDRESSES"].split(",")[0].split(":")
if rank == 0:
    server = socket.create_server((host, int(port)), backlog=size)
    print(1 + sum(int(server.accept()[0].makefile().read()) for _ in range(size - 1)))
else:
    while (link := socket.socket()).connect_ex((host, int(port))):
        time.sleep(0.1)
    link.sendall(b"%d" % (rank + 1))
"""


async def main(count: int) -> None:
    async with offerd.Scheduler() as scheduler:
        request = offerd.Request(cpus=0.5, ports=1, count=count, gang=True, one_per="hostname")
        job = scheduler.submit(request, offerd.Command(["python3", "-c", MEMBER], time_limit=60))
        async for task in job.updates():
            if task.ended and not task.succeeded:  # Leaving the block kills the others.
                raise SystemExit(f"Member {task.index} has failed: {task.message}")
        print("Members:", *(task.agent.hostname for task in job.tasks))
        print("Sum:", int(await scheduler.read(job.tasks[0], "stdout")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2)
    asyncio.run(main(**vars(parser.parse_args())))
