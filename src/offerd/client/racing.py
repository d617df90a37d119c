"""Running coroutines side by side: until one ends, or a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CALLS_AT_ONCE = 16  # Each takes a connection, which with TLS costs as much as ten calls.


async def race(*contenders: Awaitable[T]) -> T:
    """Return the result, or raise the exception, of the first to end. The others are cancelled and waited for."""
    # A frame that held the tasks would be in a cycle with the exception, which a daemon frees only rarely.
    return (await _first_to_end(contenders)).result()


async def _first_to_end(contenders: Iterable[Awaitable[T]]) -> asyncio.Future[T]:
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done)


async def map_concurrently(call: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """The results in order. Once a call has failed no more begin, and the error of the earliest item is raised."""
    left, results, errors = enumerate(items), dict[int, R](), dict[int, Exception]()

    async def work() -> None:
        while not errors and (numbered := next(left, None)):
            try:
                results[numbered[0]] = await call(numbered[1])
            except Exception as error:
                errors[numbered[0]] = error

    await asyncio.gather(*(work() for _ in range(CALLS_AT_ONCE)))
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(results))]
