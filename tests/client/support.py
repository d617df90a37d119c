import asyncio
import contextlib
import functools

from aiohttp import web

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


@contextlib.asynccontextmanager
async def serving(answer):
    """The address of a server on loopback that answers every request with this function."""
    runner = web.ServerRunner(web.Server(answer), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
