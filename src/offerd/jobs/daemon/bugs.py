"""Ends the process at once after a bug in the core."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_core(handle: Callable[..., T], *arguments: object) -> T:
    """Call the core from a task. While an exception unwound the task, the store would commit half a change."""
    try:
        return handle(*arguments)
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": "the core failed", "exception": error})
        raise
