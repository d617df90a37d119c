"""The tests' end of `Puppet.java`, and a small jar to build the drivers for."""

import queue
import shutil
import socket
import subprocess
import threading
from base64 import b64decode, b64encode
from pathlib import Path

from harness.waiting import TIMEOUT, eventually
from offerd.wire.proto import mesos_pb2 as pb

QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
_MESSAGES = """Credential ExecutorID ExecutorInfo Filters FrameworkID FrameworkInfo MasterInfo OfferID Request SlaveID
    SlaveInfo TaskID TaskInfo TaskStatus"""
_CALLBACKS = {
    "Scheduler": """registered FrameworkID MasterInfo, reregistered MasterInfo, disconnected, error String,
        resourceOffers java.util.List<Offer>, offerRescinded OfferID, statusUpdate TaskStatus, slaveLost SlaveID,
        frameworkMessage ExecutorID SlaveID byte[], executorLost ExecutorID SlaveID int""",
    "Executor": """registered ExecutorInfo FrameworkInfo SlaveInfo, reregistered SlaveInfo, disconnected, shutdown,
        launchTask TaskInfo, killTask TaskID, frameworkMessage byte[], error String""",
}
_STATE_CLASSES = {
    "State": """interface State { Future<Variable> fetch(String name); Future<Variable> store(Variable it);
        Future<Boolean> expunge(Variable it); Future<java.util.Iterator<String>> names(); }""",
    "AbstractState": "abstract class AbstractState implements State { protected native void finalize(); }",
    "Variable": """class Variable { protected Variable() {} protected native void finalize();
        public native byte[] value(); public native Variable mutate(byte[] value); }""",
}


def javac(*arguments):
    subprocess.run(["javac", *(f"-J{it}" for it in QUICK_START), *arguments], check=True)


def small_mesos_jar(folder):
    """Mesos's interfaces, with messages that only keep their bytes. That is all that the drivers ask of protobuf."""

    def message(name, nested=""):
        return f"""public static class {name} {{ byte[] data; {nested} public byte[] toByteArray() {{ return data; }}
            public static {name} parseFrom(byte[] data) {{ {name} it = new {name}(); it.data = data; return it; }} }}"""

    def callback(role, name, *types):
        return f"void {name}({role}Driver driver{''.join(f', {it} p{at}' for at, it in enumerate(types))});"

    messages = [*map(message, _MESSAGES.split()), message("Offer", message("Operation"))]
    constraints = message("OfferConstraints")
    sources = {
        "Protos": f"class Protos {{ public enum Status {{ {', '.join(pb.Status.keys())} }} {''.join(messages)} }}"
    }
    for role, callbacks in _CALLBACKS.items():
        methods = "".join(callback(role, *it.split()) for it in callbacks.split(","))
        sources |= {role: f"interface {role} {{ {methods} }}", f"{role}Driver": f"interface {role}Driver {{}}"}
    (folder / "scheduler").mkdir()
    (folder / "scheduler/Protos.java").write_text(
        f"package org.apache.mesos.scheduler; public class Protos {{ {constraints} }}"
    )
    for name, text in sources.items():
        (folder / f"{name}.java").write_text(
            f"package org.apache.mesos; import org.apache.mesos.Protos.*; public {text}"
        )
    for name, text in _STATE_CLASSES.items():
        (folder / f"{name}.java").write_text(
            f"package org.apache.mesos.state; import java.util.concurrent.Future; public {text}"
        )
    (folder / "classes").mkdir()
    javac("-d", folder / "classes", *folder.rglob("*.java"))
    return Path(shutil.make_archive(folder / "mesos", "zip", folder / "classes")).rename(folder / "mesos.jar")


class Puppet:
    """Calling a method calls the driver's, and returns its `Status` by name. `take` gives a callback's arguments."""

    def __init__(self, classpath, role):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.command = ["java", *QUICK_START, "-cp", classpath, "Puppet", role, str(self._listener.getsockname()[1])]
        self.callbacks, self._outcomes, self._socket = [], queue.Queue(), None

    def accept(self):
        self._listener.settimeout(TIMEOUT)
        self._socket, _ = self._listener.accept()
        threading.Thread(target=self._read, daemon=True).start()

    def close(self):
        """Have `main` return."""
        self._listener.close()
        if connection := self._socket:
            self._socket = None
            with connection:
                connection.shutdown(socket.SHUT_WR)

    def send(self, method, *values):
        """Call a method, and do not wait for it to return."""
        self._socket.sendall(f"{' '.join([method, *map(_encode, values)])}\n".encode())

    def __getattr__(self, method):
        def call(*values):
            self.send(method, *values)
            kind, text = self._outcomes.get(timeout=TIMEOUT)
            if kind == "thrown":
                raise RuntimeError(text)
            return text

        return call

    def heard(self, name):
        return [values for it, *values in self.callbacks if it == name]

    def take(self, name):
        values = eventually(lambda: self.heard(name), explain=lambda: f"no {name} in {self.callbacks}")[0]
        self.callbacks.remove([name, *values])
        return values[0] if len(values) == 1 else values

    def _read(self):
        with self._socket.makefile() as lines:
            for name, *words in map(str.split, lines):
                line = [name, *map(_decode, words)]
                (self._outcomes.put if name in ("returned", "thrown") else self.callbacks.append)(line)


def _encode(value):
    if isinstance(value, list):
        return "[" + ",".join(map(_encode, value))
    if isinstance(value, bytes | str | bool):
        kind, data = type(value).__name__, value if isinstance(value, bytes) else str(value).encode()
    else:
        package, name = value.DESCRIPTOR.file.package, value.DESCRIPTOR.full_name
        kind = f"{package}.Protos".removeprefix("mesos.v1.") + name.removeprefix(package).replace(".", "$")
        kind, data = kind.replace("Agent", "Slave"), value.SerializeToString()
    return f"{kind}:{b64encode(data).decode()}"


def _decode(word):
    if word.startswith("["):
        return [_decode(it) for it in word[1:].split(",") if it]
    kind, _, data = word.replace("Slave", "Agent", word.startswith("Slave")).partition(":")
    plain = {"byte[]": bytes, "String": bytes.decode, "Integer": int}
    return (plain.get(kind) or getattr(pb, kind).FromString)(b64decode(data))
