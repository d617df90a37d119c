import asyncio
import functools

from harness.waiting import TIMEOUT


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 3 * TIMEOUT))

    return run


async def running(job, count=1):
    tasks = {}
    async for task in job.updates():
        assert not task.ended, task
        if task.running:
            tasks[task.id] = task
        if len(tasks) == count:
            break
    return list(tasks.values())


async def until(probe):
    while not await asyncio.to_thread(probe):
        await asyncio.sleep(0.02)


async def first(source, wanted):
    async for item in source:
        if wanted(item):
            return item
    raise AssertionError("it never came")
