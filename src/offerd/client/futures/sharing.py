"""Getting each shared value to the workers whose calls need it, with one copy on each machine."""

import asyncio
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Sequence

from offerd.client.futures.handles import Shared
from offerd.client.futures.remote import BORROW, DROP, RECEIVE, Access, FileServer, machine, view_of
from offerd.client.futures.worker import Worker
from offerd.model.parsers import MEGABYTE

MAX_LENDERS = 3  # How many holders of a value a worker asks for it, before the client sends it again.


class _Value:
    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[Worker, Access] = {}
        self.receivers: set[Worker] = set()  # The kernel charges a file's memory to the process that wrote it.
        self.locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # By machine.


class SharedValues:
    """The values of one pool. The client keeps each one's file, for workers that start later."""

    def __init__(self, worker_memory: int) -> None:
        self._worker_memory = worker_memory
        self._values: dict[bytes, _Value] = {}
        self._charged: Counter[Worker] = Counter()
        self._machine, self._server = machine(), FileServer()
        self._is_closed = False
        asyncio.get_running_loop().add_reader(self._server.socket, self._server.answer)

    def add(self, key: bytes, file: int) -> None:
        self._server.files[key], self._values[key] = file, _Value(os.fstat(file).st_size)
        if self._is_closed:
            self.drop(key)

    def drop(self, key: bytes) -> None:
        if value := self._values.pop(key, None):
            self._server.remove(key)
            self._charged -= dict.fromkeys(value.receivers, value.size)
            for worker in value.holders:
                worker.channel.send(b"", kind=DROP, key=key)

    def close(self) -> None:
        self._is_closed = True
        for key in list(self._values):
            self.drop(key)
        asyncio.get_running_loop().remove_reader(self._server.socket)
        self._server.socket.close()

    def forget(self, worker: Worker) -> int:
        """Forget a worker that has gone. Returns how many bytes of values it was charged for."""
        for value in self._values.values():
            value.holders.pop(worker, None)
            value.receivers.discard(worker)
        return self._charged.pop(worker, 0)

    def are_with(self, worker: Worker, handles: Sequence[Shared]) -> bool:
        return all(worker in self._values[it.key].holders for it in handles if it.key)

    async def supply(self, worker: Worker, handles: Sequence[Shared]) -> bool:
        """Give the worker the values that it lacks. Returns False if it is lost meanwhile."""
        for key in (it.key for it in handles if it.key):
            if worker not in (value := self._values[key]).holders:
                async with value.locks[worker.machine]:
                    access = await self._lend(worker, key, value) or await self._send(worker, key, value)
                    if not access or worker.channel.closed.is_set():
                        return False
                    value.holders[worker] = access
        return True

    async def _lend(self, worker: Worker, key: bytes, value: _Value) -> Access | None:
        lenders = [self._server.access] * (worker.machine == self._machine)
        lenders += (access for it, access in value.holders.items() if it.machine == worker.machine)
        return await _ask(worker, BORROW, key, pickle.dumps(lenders[:MAX_LENDERS])) if lenders else None

    async def _send(self, worker: Worker, key: bytes, value: _Value) -> Access | None:
        if worker.channel.closed.is_set():
            return None
        if 0 < self._worker_memory <= (total := self._charged[worker] + value.size):
            raise MemoryError(
                f"The worker on {worker.host} would hold {total / MEGABYTE:,.0f} MB of shared values, and has "
                f"mem={self._worker_memory // MEGABYTE}. Give the executor a larger `mem`, or drop other handles."
            )
        content = view_of(self._server.files[key])
        value.receivers.add(worker)
        self._charged[worker] = total
        return await _ask(worker, RECEIVE, key, content)


async def _ask(worker: Worker, kind: int, key: bytes, body: bytes | memoryview) -> Access | None:
    answer = await worker.channel.ask(body, kind, key)
    return pickle.loads(answer[1]) if answer and answer[1] else None
