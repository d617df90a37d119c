"""A worker's program. Its source travels with the task, so it may import nothing but the standard library.

Nothing secret travels with the task, since other users may see that. The task has the client's certificate, so the
worker knows its client. The worker makes a token and puts the token's hash in its sandbox, where only its user can
write, so the client knows its worker. The client dials, since it can reach agents and they may not reach it, but in TLS
it is the server.
"""

import contextlib
import hashlib
import json
import mmap
import os
import pickle
import queue
import select
import signal
import socket
import ssl
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

ANNOUNCEMENT = "worker.json"
TOKEN_BYTES = 32
HEADER = struct.Struct("!BQ")  # The kind of a message, and its length.
VALUE, RAISED, UNREADABLE_CALL, UNWRITABLE_RESULT = range(4)
HANDSHAKE_SECONDS = 20
CLIENT_SECONDS = 30
NO_CLIENT_STATUS = 213  # An exit status that no shell, Python or signal gives.
EXIT_SECONDS = 5
ONE_WRITE_BYTES = 1 << 16
# A peer whose machine has vanished is given up after a minute and a half.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}

Message = tuple[int, bytes]


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def main() -> None:
    """Fork the worker, and watch the client from the parent, since a call can hold the interpreter's lock for any time.

    The watcher is the parent because, in an image, nothing inside the container can kill the first process.
    """
    is_busy = mmap.mmap(-1, 1)
    from_worker, to_watcher = socket.socketpair()
    if worker := os.fork():
        threading.Thread(target=_end_with_client, args=[worker, from_worker, is_busy], daemon=True).start()
        _exit_as(worker)
    from_worker.close()
    token = os.urandom(TOKEN_BYTES)
    connection = _connect(token)
    with to_watcher:
        socket.send_fds(to_watcher, [b"."], [connection.fileno()])
    _CallServer(connection, is_busy).serve(token)


def _end_with_client(worker: int, from_worker: socket.socket, is_busy: mmap.mmap) -> None:
    """Kill the worker when the client hangs up. An idle one gets time to exit by itself, and so to run `atexit`."""
    poller = select.poll()
    poller.register(socket.recv_fds(from_worker, 1, 1)[1][0], select.POLLRDHUP)
    poller.poll()
    time.sleep(0 if is_busy[0] else EXIT_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _exit_as(worker: int) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(worker, number))
    while (ended := os.wait())[0] != worker:  # The first process of a container inherits orphans.
        pass
    if (code := os.waitstatus_to_exitcode(ended[1])) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)


def _sandbox() -> Path:
    """The sandbox, which in an image need not be the working directory."""
    return Path(os.environ.get("MESOS_SANDBOX", ".")).absolute()


def _connect(token: bytes) -> ssl.SSLSocket:
    host, port, certificate = json.loads(os.environ.pop("OFFERD_WORKER_SETTINGS"))
    try:
        listener = socket.create_server((host, port))
    except OSError:  # Nothing keeps other programs off a task's port.
        listener = socket.create_server((host, 0))
    draft = _sandbox() / f"{ANNOUNCEMENT}.new"
    draft.write_text(json.dumps([listener.getsockname()[1], hashlib.sha256(token).hexdigest()]))
    draft.replace(_sandbox() / ANNOUNCEMENT)
    with listener:
        connection = _await_client(listener, certificate)
        listener.shutdown(socket.SHUT_RDWR)
    return connection


def _await_client(listener: socket.socket, certificate: str) -> ssl.SSLSocket:
    """Accept callers until one is the client. Each has a thread, so that a silent caller blocks no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # Only the client's own certificate is trusted, so the name does not matter.
    context.load_verify_locations(cadata=certificate)
    authenticated: queue.SimpleQueue[ssl.SSLSocket] = queue.SimpleQueue()

    def check(caller: socket.socket) -> None:
        caller.settimeout(HANDSHAKE_SECONDS)
        try:
            authenticated.put(context.wrap_socket(caller))
        except OSError as error:
            print(f"Refused a caller that is not the client: {error}", file=sys.stderr)

    def accept() -> None:
        try:
            while True:
                threading.Thread(target=check, args=[listener.accept()[0]], daemon=True).start()
        except OSError:
            return

    threading.Thread(target=accept, daemon=True).start()
    try:
        return authenticated.get(timeout=CLIENT_SECONDS)
    except queue.Empty:
        print(f"The client has not connected in {CLIENT_SECONDS} seconds.", file=sys.stderr)
        sys.exit(NO_CLIENT_STATUS)


class _CallServer:
    def __init__(self, connection: ssl.SSLSocket, is_busy: mmap.mmap) -> None:
        connection.settimeout(None)
        tune(connection)
        self._connection, self._input = connection, connection.makefile("rb")
        self._is_busy = is_busy
        self._kept: dict[str, Any] | None = None  # The globals of `__main__` that the initializer uses.

    def serve(self, token: bytes) -> None:
        try:
            self._send(VALUE, token)
            self._dumps = _install(*pickle.loads(self._receive()))
            while True:
                self._send(*self._answer(self._receive()))
        except (EOFError, ConnectionError, TimeoutError, ssl.SSLError):
            return

    def _answer(self, call: bytes) -> Message:
        self._is_busy[0], failure = True, UNREADABLE_CALL
        try:
            anchor, function, args, kwargs = pickle.loads(call)
            failure = RAISED
            result = self._run(anchor.__globals__ if anchor else {}, lambda: function(*args, **kwargs))
            failure = UNWRITABLE_RESULT
            return VALUE, self._dumps(result)
        except BaseException as error:
            return failure, pickle.dumps(("".join(traceback.format_exception(error)), self._dump_error(error)))
        finally:
            self._is_busy[0] = False

    def _run(self, main_globals: dict[str, Any], call: Callable[[], object]) -> object:
        """A function that is sent whole brings its own copy of its globals, which would undo the initializer's work."""
        if self._kept is None:
            self._kept = main_globals
            return call()
        main_globals.update(self._kept)
        try:
            return call()
        finally:
            self._kept.update({name: main_globals[name] for name in self._kept if name in main_globals})

    def _dump_error(self, error: BaseException) -> bytes:
        try:
            return self._dumps(error)
        except Exception:
            return b""

    def _receive(self) -> bytes:
        return self._read(HEADER.unpack(self._read(HEADER.size))[1])

    def _read(self, size: int) -> bytes:
        if len(data := self._input.read(size)) < size:
            raise EOFError
        return data

    def _send(self, kind: int, body: bytes) -> None:
        header = HEADER.pack(kind, len(body))
        for piece in (header + body,) if len(body) < ONE_WRITE_BYTES else (header, body):
            self._connection.sendall(piece)


def _install(cloudpickle_files: dict[str, bytes], client_path: list[str]) -> Callable[[object], bytes]:
    """Both ends need the same version of cloudpickle, so the client sends its own."""
    package = _sandbox() / ".worker/cloudpickle"
    package.mkdir(parents=True)
    for name, source in cloudpickle_files.items():
        (package / name).write_bytes(source)
    sys.path[:] = [str(package.parent), str(_sandbox()), str(Path.cwd()), *client_path, *filter(None, sys.path)]
    import cloudpickle

    dumps: Callable[[object], bytes] = cloudpickle.dumps
    return dumps


if __name__ == "__main__":
    main()
