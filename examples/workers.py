"""Long-lived workers with ports. As in Storm, each agent has one supervisor, a custom executor that holds its workers.

A worker counts the words that are sent to its port, and each supervisor tells the scheduler its total when asked.
This file is both programs, so the agents need it, and this Python, at the same paths.

python workers.py --count 3
"""

import argparse
import asyncio
import contextlib
import json
import sys
from collections import Counter

import offerd


async def supervise() -> None:
    words: Counter[str] = Counter()

    async def count_words(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            async for line in reader:
                words.update(line.decode(errors="replace").split())

    async def work(task: offerd.Assignment) -> None:
        async with await asyncio.start_server(count_words, task.executor.hostname, task.ports[0]) as server:
            task.report(healthy=True)
            await server.serve_forever()

    await offerd.Executor(work, on_message=lambda _: json.dumps(dict(words.most_common(5))).encode()).serve()


async def poll(scheduler: offerd.Scheduler) -> None:
    while True:
        await asyncio.sleep(1)
        for task in {task.agent.id: task for task in scheduler.tasks if task.running}.values():
            scheduler.send(task, b"top")


async def show(scheduler: offerd.Scheduler) -> None:
    tops: dict[str, bytes] = {}
    async for event in scheduler.events():
        match event:
            case offerd.Task(ended=True):
                print(f"Worker {event.index} has ended: {event.message}", flush=True)
            case offerd.Task(healthy=True):
                print(f"Worker {event.index} listens at {event.agent.hostname}:{event.ports[0]}", flush=True)
            case offerd.Message() if event.data != tops.get(event.agent_id, b"{}"):
                tops[event.agent_id] = event.data
                print(f"Top words on {event.agent_id}: {event.data.decode()}", flush=True)


async def main(count: int) -> None:
    async with offerd.Scheduler() as scheduler:
        supervisor = offerd.Command([sys.executable, __file__, "--supervise"], executor="supervisor")
        scheduler.submit(offerd.Request(cpus=0.25, mem=128, ports=1, count=count), supervisor, keep_alive=True)
        await asyncio.gather(poll(scheduler), show(scheduler))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3)
    parser.add_argument("--supervise", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(supervise() if options.supervise else main(options.count))
