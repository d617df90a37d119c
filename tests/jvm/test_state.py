"""`ZooKeeperState`, in a JVM and on a real ZooKeeper."""

import contextlib
import subprocess
from base64 import b64decode, b64encode
from pathlib import Path

import psutil
import pytest
from kazoo.protocol.serialization import Delete, SetData
from kazoo.security import Permissions

from ha.zookeeper import Relay, running
from harness.cluster import is_running
from harness.waiting import TIMEOUT, eventually
from harness.wire import HOST

from .puppet import QUICK_START, javac

# An Entry as `protoc --encode` writes it from Mesos's own state.proto.
LIBMESOS_NODE = b"\n\x06J_tick\x12\x100123456789abcdef\x1a\x03\x00\xff!"
NULL, TRUE, FALSE = b"null", b"true", b"false"


class JavaError(Exception):
    pass


class Jvm:
    """The tests' end of `StatePuppet.java`."""

    def __init__(self, process):
        self.process = process

    def __call__(self, *words):
        line = b" ".join(b64encode(it if isinstance(it, bytes) else str(it).encode()) for it in words)
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()
        outcome, _, answer = self.process.stdout.readline().partition(b" ")
        if outcome != b"returned":
            raise JavaError(b64decode(answer).decode())
        return b64decode(answer)

    def get(self, future, seconds=TIMEOUT):
        return self("get", future, int(seconds * 1000))

    def children(self):
        return set(psutil.Process(self.process.pid).children())


class State:
    """Its methods wait for their futures."""

    def __init__(self, jvm, port, znode, *login):
        self.jvm, self.znode, self.id = jvm, znode, jvm("new", f"{HOST}:{port}", znode, *login)

    def __getattr__(self, method):
        return lambda *arguments: self.jvm.get(self.jvm(method, self.id, *arguments))

    def read(self, name):
        return self.jvm("value", self.fetch(name))

    def write(self, name, value):
        return self.store(self.jvm("mutate", self.fetch(name), value))


@pytest.fixture(scope="module")
def command(classpath, tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    javac("-cp", classpath, "-d", folder, Path(__file__).with_name("StatePuppet.java"))
    return ["java", *QUICK_START, "-cp", f"{classpath}:{folder}", "StatePuppet"]


@contextlib.contextmanager
def started(command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Jvm(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def jvm(command):
    with started(command) as jvm:
        yield jvm


@pytest.fixture(scope="module")
def zookeeper(tmp_path_factory):
    with running(tmp_path_factory.mktemp("zookeeper")) as client:
        yield client


@pytest.fixture(scope="module")
def relay(zookeeper):
    with contextlib.closing(Relay(zookeeper.port)) as relay:
        yield relay


@pytest.fixture(scope="module")
def shared_state(jvm, relay):
    return State(jvm, relay.port, "/ann@work/state/")


@pytest.fixture
def state(shared_state, zookeeper):
    zookeeper.delete(shared_state.znode, recursive=True)
    return shared_state


def test_variables_are_fetched_stored_listed_and_expunged(state):
    assert (state.read("a"), state.names()) == (b"", b"")
    assert state.expunge(state.fetch("a")) == FALSE
    stored = state.write("é 中", b"\x00\xff")
    state.write("a", b"")
    assert (state.read("é 中"), state.names().decode()) == (b"\x00\xff", "a,é 中")
    assert state.expunge(stored) == TRUE
    assert state.names() == b"a"


def test_only_the_latest_version_of_a_variable_can_be_changed(state, jvm):
    first, rival = state.fetch("a"), state.fetch("a")
    second = state.store(jvm("mutate", first, b"one"))
    assert state.store(jvm("mutate", rival, b"rival")) == NULL
    third = state.store(second)  # A store of the same value makes a new version too.
    assert (state.store(second), state.expunge(second)) == (NULL, FALSE)
    assert (jvm("value", first), state.read("a")) == (b"", b"one")
    assert state.expunge(third) == TRUE
    assert state.store(second) != NULL  # As in libmesos, any version can make a missing variable.


def test_nodes_are_those_of_libmesos(state, zookeeper):
    zookeeper.create(f"{state.znode}J_tick", LIBMESOS_NODE, makepath=True)
    assert state.read("J_tick") == b"\x00\xff!"
    state.store(state.fetch("J_tick"))
    written, _ = zookeeper.get(f"{state.znode}J_tick")
    assert written != LIBMESOS_NODE
    assert written[:10] + b"0123456789abcdef" + written[26:] == LIBMESOS_NODE
    state.write("empty", b"")
    assert zookeeper.get(f"{state.znode}empty")[0].endswith(b"\x1a\x00")  # libmesos requires the field.


@pytest.mark.parametrize(
    ("name", "size", "complaint"),
    [
        ("big", 1 << 20, "too big"),
        ("big", (1 << 20) - 40, "jute.maxbuffer"),
        ("", 0, "cannot be the name"),
        ("../up", 0, "cannot be the name"),
        ("no/parent", 0, "NoNodeError"),
        ("\x01", 0, "BadArgumentsError"),
        ("foreign", 0, "holds no variable"),
    ],
)
def test_a_refused_request_fails_alone(state, zookeeper, name, size, complaint):
    zookeeper.create(f"{state.znode}foreign", b"not protobuf", makepath=True)
    with pytest.raises(JavaError, match=f"ExecutionException.*{complaint}"):
        state.write(name, bytes(size))
    state.write("large", bytes(1_040_000))
    assert (len(state.read("large")), state.names()) == (1_040_000, b"foreign,large")


def test_requests_wait_in_order_while_the_session_is_lost(state, jvm, relay):
    changed = jvm("mutate", state.write("a", b"old"), b"new")
    relay.up.clear()
    store, fetch = jvm("store", state.id, changed), jvm("fetch", state.id, "a")
    with pytest.raises(JavaError, match="TimeoutException"):
        jvm.get(store, seconds=1.5)
    relay.cut()
    assert jvm("value", jvm.get(fetch)) == jvm("value", jvm.get(store)) == b"new"


@pytest.mark.parametrize(("method", "request_kind"), [("store", SetData), ("expunge", Delete)])
def test_a_change_whose_answer_is_lost_counts_as_done(state, jvm, relay, zookeeper, method, request_kind):
    changed, path = jvm("mutate", state.write("a", b"old"), b"new"), f"{state.znode}a"
    relay.last_request = request_kind.type.to_bytes(4) + len(path).to_bytes(4) + path.encode()
    future = jvm(method, state.id, changed)
    eventually(lambda: not (stat := zookeeper.exists(path)) or stat.version)
    with pytest.raises(JavaError, match="TimeoutException"):
        jvm.get(future, seconds=0.05)
    relay.cut()
    assert jvm.get(future) not in (NULL, FALSE)
    assert state.read("a") == (b"new" if method == "store" else b"")


def test_with_a_login_anyone_reads_and_only_its_owner_writes(jvm, zookeeper):
    owner = State(jvm, zookeeper.port, "/closed", "digest", "ann:open@sesame")
    owner.write("a", b"ann's")
    acl, _ = zookeeper.get_acls(f"{owner.znode}/a")
    assert {it.id.scheme: it.perms for it in acl} == {"world": Permissions.READ, "digest": Permissions.ALL}
    stranger = State(jvm, zookeeper.port, owner.znode)
    assert stranger.read("a") == b"ann's"
    with pytest.raises(JavaError, match="denies a store"):
        stranger.write("a", b"mine")
    assert owner.expunge(owner.fetch("a")) == TRUE


@pytest.mark.parametrize(
    ("settings", "complaint"), [(("/a", "sasl", "ann"), "'digest' only"), (("/a/../b",), "a node such as")]
)
def test_bad_settings_fail_a_request(jvm, zookeeper, settings, complaint):
    with pytest.raises(JavaError, match=complaint):
        State(jvm, zookeeper.port, *settings).names()


def test_variables_may_be_at_the_root(jvm, zookeeper):
    state = State(jvm, zookeeper.port, "/")
    state.write("top", b"")
    assert zookeeper.exists("/top")
    assert b"top" in state.names().split(b",")


def test_the_child_is_replaced_if_it_dies_and_ends_with_its_state(jvm, relay, zookeeper):
    others, state = jvm.children(), State(jvm, relay.port, "/replaced")
    state.write("a", b"kept")
    relay.up.clear()
    future = jvm("names", state.id)
    (jvm.children() - others).pop().kill()
    with pytest.raises(JavaError, match="has ended"):
        jvm.get(future)
    relay.heal()
    assert state.read("a") == b"kept"
    jvm("forget", state.id)
    eventually(lambda: jvm.children() <= others)


def test_a_child_that_waits_for_zookeeper_ends_with_the_jvm(command, relay):
    relay.up.clear()
    with started(command) as jvm:
        jvm("names", State(jvm, relay.port, "/away").id)
        [child] = jvm.children()
        jvm.process.stdin.close()
        assert jvm.process.wait(TIMEOUT) == 0
    eventually(lambda: not is_running(child.pid))
    relay.cut()
