"""A call on its way to a worker, and its answer on the way back."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from types import FunctionType
from typing import Any

import cloudpickle

from offerd.client.futures.handles import Shared, noting_handles
from offerd.client.futures.remote import RAISED, UNREADABLE_CALL, VALUE

_IMPORT_REMEDY = " Send your own modules with upload=, and name other packages with requirements=."


class RemoteTraceback(Exception):
    """The `__cause__` of what a worker has raised, so that both tracebacks are printed."""


class FunctionCall(Future[Any]):
    def __init__(self, payload: bytes, handles: list[Shared], on_cancel: Callable[["FunctionCall"], object]) -> None:
        super().__init__()
        self.payload, self.handles, self._on_cancel = payload, handles, on_cancel
        self.tries = 0
        if handles:  # The call keeps its values from being freed, but only until it is done.
            self.add_done_callback(lambda _: handles.clear())

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self._on_cancel(self)
        return is_cancelled

    def settle(self, kind: int, answer: bytearray, host: str) -> None:
        self.payload = b""
        try:
            result = read_answer(kind, answer, host)
        except BaseException as error:
            self.set_exception(error.with_traceback(None))
        else:
            self.set_result(result)


def main_anchor() -> FunctionType:
    """A function to pickle with each call. It shares `__main__`'s globals, so the worker finds them through it."""
    return FunctionType((lambda: None).__code__, vars(sys.modules["__main__"]))


def write_call(
    anchor: FunctionType | None, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[bytes, list[Shared]]:
    """The pickled call, and the handles in it."""
    try:
        return noting_handles(cloudpickle.dumps, (anchor, function, args, kwargs))
    except Exception as error:
        raise pickle.PicklingError(f"The function or its arguments cannot be sent to a worker: {error}") from error


def read_answer(kind: int, answer: bytearray, host: str) -> object:
    """The call's result. Raises what the call raised."""
    if kind == VALUE:
        try:
            return pickle.loads(answer)
        except Exception as error:
            raise pickle.UnpicklingError(f"The function's result cannot be read here: {error!r}") from error
    text, pickled = pickle.loads(answer)
    cause, last_line = RemoteTraceback(f"On {host}:\n{text.rstrip()}"), text.rstrip().rpartition("\n")[2]
    if kind == UNREADABLE_CALL:
        remedy = _IMPORT_REMEDY * last_line.startswith("ModuleNotFoundError")
        raise pickle.UnpicklingError(f"The worker on {host} cannot read the call: {last_line}.{remedy}") from cause
    if kind != RAISED:
        raise pickle.PicklingError(f"The function's result cannot be sent back: {last_line}") from cause
    try:
        raised = pickle.loads(pickled)
    except Exception:
        raised = pickle.PicklingError(f"The function raised an exception that cannot be sent back: {last_line}")
    raise raised from cause
