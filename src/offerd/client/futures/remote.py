"""A worker's program. Its source travels with the task, so it may import nothing but the standard library.

Nothing secret travels with the task, since other users may see that. The task has the client's certificate, so the
worker knows its client. The worker makes a token and puts the token's hash in its sandbox, where only its user can
write, so the client knows its worker. The client dials, since it can reach agents and they may not reach it, but in TLS
it is the server.

A shared value is a sealed file in memory, which all workers on a machine map. A worker borrows that file from the
client or from another worker if one on its machine has it, and otherwise receives the value from the client.
"""

import array
import contextlib
import fcntl
import gc
import hashlib
import hmac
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
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

ANNOUNCEMENT = "worker.json"
TOKEN_BYTES = 32
HEADER = struct.Struct("!BQ")  # The kind of a message, and its length.
CALL, BORROW, RECEIVE, DROP = range(4)  # What the client sends. All but the last have an answer.
VALUE, RAISED, UNREADABLE_CALL, UNWRITABLE_RESULT = range(4)  # The answers.
KEY_BYTES = 16  # Of the name of a shared value.
BORROW_SECONDS = 2
PIECE_BYTES = 1 << 18
HANDSHAKE_SECONDS = 20
CLIENT_SECONDS = 30
NO_CLIENT_STATUS = 213  # An exit status that no shell, Python or signal gives.
EXIT_SECONDS = 5
ONE_WRITE_BYTES = 1 << 16
# A peer whose machine has vanished is given up after a minute and a half.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}
# Linux's numbers. The Pythons of conda-forge and uv lack these names, and `os.memfd_create`.
_CLOEXEC_AND_SEALABLE, _ADD_SEALS, _NO_SHRINK_GROW_OR_WRITE = 1 | 2, 1033, 2 | 4 | 8

Message = tuple[int, bytes]
Access = tuple[bytes, bytes, bytes]  # A `FileServer`'s address, its askers' secret, and its own.


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def machine() -> str:
    """A name that processes have in common if they can reach each other's `FileServer`."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/net").readlink())
    except OSError:
        return os.urandom(KEY_BYTES).hex()


def sealed_file(pieces: Iterable[bytes | memoryview]) -> int:
    """A file in memory that nobody can change. It has no path, so it goes with the last process that has it open."""
    import ctypes  # Here, since a worker that receives no value needs neither its time nor its library.

    if (file := int(ctypes.CDLL(None, use_errno=True).memfd_create(b"offerd-shared", _CLOEXEC_AND_SEALABLE))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    try:
        with open(file, "wb", closefd=False) as output:
            output.writelines(pieces)
        fcntl.fcntl(file, _ADD_SEALS, _NO_SHRINK_GROW_OR_WRITE)
    except BaseException:
        os.close(file)
        raise
    return file


def view_of(file: int) -> memoryview:
    """The mapping is private since Linux before 6.7 refuses a shared one of a sealed file. Nothing is copied."""
    return memoryview(mmap.mmap(file, 0, mmap.MAP_PRIVATE, mmap.PROT_READ))


class FileServer:
    """Hands open files to the pool's other processes on this machine.

    Its socket is abstract, so it works across containers and leaves nothing behind. But anyone may write to such a
    socket, or take its address once it has closed, so each side shows a secret that travels only over TLS.
    """

    GET, PUT = b"g", b"p"  # A PUT without a file removes one.

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(b"\0offerd-shared-" + os.urandom(KEY_BYTES).hex().encode())
        self.access: Access = self.socket.getsockname(), os.urandom(TOKEN_BYTES), os.urandom(TOKEN_BYTES)
        self.files: dict[bytes, int] = {}

    def answer(self) -> None:
        request, files, _, asker = socket.recv_fds(self.socket, TOKEN_BYTES + 1 + KEY_BYTES, 1)
        _, password, proof = self.access
        verb, key = request[TOKEN_BYTES : TOKEN_BYTES + 1], request[TOKEN_BYTES + 1 :]
        is_known = hmac.compare_digest(request[:TOKEN_BYTES], password)
        if is_known and verb == self.GET:
            rights = array.array("i", [self.files[key]] if key in self.files else [])
            with contextlib.suppress(OSError):  # The asker has given up.
                self.socket.sendmsg(
                    [proof], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], socket.MSG_DONTWAIT, asker
                )
        elif is_known:
            self.remove(key)
            if files:
                self.files[key] = files.pop()
        for file in files:
            os.close(file)

    def remove(self, key: bytes) -> None:
        if key in self.files:
            os.close(self.files.pop(key))

    def serve(self) -> NoReturn:
        while True:
            self.answer()


def get_file(access: Access, key: bytes) -> int | None:
    with contextlib.suppress(OSError), _request(access, FileServer.GET + key, []) as asker:
        proof, files, _, _ = socket.recv_fds(asker, TOKEN_BYTES, 1)
        if files and hmac.compare_digest(proof, access[2]):
            os.set_inheritable(files[0], False)
            return files[0]
        for file in files:
            os.close(file)
    return None


@contextlib.contextmanager
def _request(access: Access, request: bytes, files: list[int]) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
        asker.settimeout(BORROW_SECONDS if request.startswith(FileServer.GET) else None)
        asker.bind("")  # The kernel picks an address for the answer.
        asker.connect(access[0])
        socket.send_fds(asker, [access[1] + request], files)
        yield asker


class _SharedValues:
    """The values that this worker has mapped."""

    def __init__(self, own: Access) -> None:
        self._own = own
        self._views: dict[bytes, memoryview] = {}
        self._cached: dict[bytes, object] = {}

    def add(self, key: bytes, file: int | None) -> Message:
        """The answer tells the client where other workers can borrow the file, and is empty if there is no file."""
        if file is None:
            return VALUE, b""
        with _request(self._own, FileServer.PUT + key, [file]):
            self._views[key] = view_of(file)
        os.close(file)
        return VALUE, pickle.dumps(self._own)

    def drop(self, key: bytes) -> None:
        with _request(self._own, FileServer.PUT + key, []):
            mapping = weakref.ref(self._views.pop(key).obj)
            self._cached.pop(key, None)
        if mapping() is not None:  # The value may have a cycle, and an idle worker would never collect that.
            gc.collect()

    def load(self, key: bytes, spans: list[tuple[int, int]], is_cached: bool) -> object:
        """What a handle becomes when a call is unpickled. The first span is the pickle, and the rest its buffers."""
        if key in self._cached:
            return self._cached[key]
        pickled, *buffers = (self._views[key][start:end] for start, end in spans)
        value = pickle.loads(pickled, buffers=buffers)
        if is_cached:
            self._cached[key] = value
        return value


shared_values: _SharedValues  # A pickled handle refers to this name.


def main() -> None:
    """Fork the worker, and watch the client from the parent, since a call can hold the interpreter's lock for any time.

    The watcher is the parent because, in an image, nothing inside the container can kill the first process. It also
    serves the worker's shared values.
    """
    global shared_values
    is_busy, server = mmap.mmap(-1, 1), FileServer()
    from_worker, to_watcher = socket.socketpair()
    if worker := os.fork():
        threading.Thread(target=_end_with_client, args=[worker, from_worker, is_busy], daemon=True).start()
        threading.Thread(target=server.serve, daemon=True).start()
        _exit_as(worker)
    from_worker.close()
    server.socket.close()
    shared_values = _SharedValues(server.access)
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
    draft.write_text(json.dumps([listener.getsockname()[1], hashlib.sha256(token).hexdigest(), machine()]))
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
            self._dumps = _install(*pickle.loads(self._read(self._read_header()[1])))
            while True:
                self._obey(*self._read_header())
        except (EOFError, ConnectionError, TimeoutError, ssl.SSLError):
            return

    def _obey(self, kind: int, size: int) -> None:
        if kind == CALL:
            self._send(*self._answer(self._read(size)))
            return
        key, size = self._read(KEY_BYTES), size - KEY_BYTES
        if kind == BORROW:
            files = (get_file(access, key) for access in pickle.loads(self._read(size)))
            self._send(*shared_values.add(key, next((it for it in files if it is not None), None)))
        elif kind == RECEIVE:
            pieces = (self._read(min(PIECE_BYTES, size - start)) for start in range(0, size, PIECE_BYTES))
            self._send(*shared_values.add(key, sealed_file(pieces)))
        else:
            shared_values.drop(key)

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

    def _read_header(self) -> tuple[int, int]:
        return HEADER.unpack(self._read(HEADER.size))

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
    folders = [package.parent, _sandbox(), Path.cwd(), *(Path(it).absolute() for it in client_path)]
    sys.path[:] = [*map(str, folders), *filter(None, sys.path)]
    import cloudpickle

    dumps: Callable[[object], bytes] = cloudpickle.dumps
    return dumps


if __name__ == "__main__":
    main()
