"""A driver that hangs up after each call is served, and nobody else who hangs up is taken for it.

A daemon is paused while the calls are made, so the kernel has always forgotten whose each connection was.
"""

import contextlib
import socket
import threading
import uuid

import pytest

from harness import wire
from harness.cluster import Cluster
from harness.messages import decode, encode, ident
from harness.waiting import TIMEOUT, becomes, eventually

from .unlinked import Unlinked

pytestmark = pytest.mark.usefixtures("only_offerd")

ALICE = ("alice", "rabbit-hole")
CALLS = 100


@pytest.fixture(scope="module", params=["closed", "credentials"])
def cluster(request, tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("unlinked"))) as cluster:
        cluster.has_credentials = request.param == "credentials"
        flags = {"credentials": cluster.file("credentials", " ".join(ALICE))}
        cluster.start_master(**(flags | {"authenticate_frameworks": True} if cluster.has_credentials else {}))
        yield cluster


@pytest.fixture
def new_driver(cluster):
    with contextlib.ExitStack() as drivers:
        yield lambda **options: drivers.enter_context(contextlib.closing(Unlinked(cluster, **options)))


@contextlib.contextmanager
def paused(daemon):
    daemon.pause()
    try:
        yield
    finally:
        daemon.resume()


def authenticate(cluster, driver):
    if cluster.has_credentials:
        step = driver.ask_for_challenge()
        with paused(cluster.master):
            driver.answer_challenge(step, *ALICE)
        assert driver.take("VERDICT")["passed"]


def subscribe(cluster, driver, **fields):
    authenticate(cluster, driver)
    with paused(cluster.master):
        driver.ask_to_subscribe(**fields)
    driver.take("FrameworkRegisteredMessage")
    return driver


def reconcile(driver, names):
    for name in names:
        driver.post("RECONCILE", tasks=[{"task_id": ident(name)}])


def answered(driver):
    return [it["update"]["status"]["task_id"]["value"] for it in driver.seen("StatusUpdateMessage")]


def refusals(daemon, driver):
    return [it for it in daemon.log.read_text().splitlines() if "refused a message" in it and driver.pid in it]


def test_every_call_is_served_in_order(cluster, new_driver):
    driver, names = subscribe(cluster, new_driver()), [str(it) for it in range(CALLS)]
    with paused(cluster.master):
        reconcile(driver, names)
    becomes(lambda: answered(driver), names)
    assert refusals(cluster.master, driver) == []


def test_calls_that_share_a_connection_keep_their_order_while_the_master_is_busy(cluster, new_driver):
    """libprocess adds a message to the connection that it is still opening."""
    driver, names = subscribe(cluster, new_driver()), [str(it) for it in range(30 * CALLS)]
    requests, write = [], driver.write
    driver.write = lambda address, request: requests.append(request)
    reconcile(driver, names)
    with socket.create_connection((wire.HOST, cluster.master.port), TIMEOUT) as flood:
        threading.Thread(target=flood.sendall, args=[b"GET /health HTTP/1.1\r\n\r\n" * 20_000], daemon=True).start()
        with paused(cluster.master):
            while requests:
                for count in (140, 1, 9):
                    write(cluster.master.address, b"".join(requests[:count]))
                    del requests[:count]
        becomes(lambda: len(answered(driver)), len(names))
    assert answered(driver) == names


def test_a_subscription_with_the_token_is_proven(cluster, new_driver):
    driver = subscribe(cluster, new_driver())
    driver.info |= {"id": ident(driver.id), "name": "renamed"}
    with paused(cluster.master):
        driver.ask_to_subscribe()
    driver.take("FrameworkReregisteredMessage")
    assert cluster.master.frameworks()[driver.id]["framework_info"]["name"] == "renamed"


def test_a_call_without_the_token_is_refused_aloud(cluster, new_driver):
    driver, other, forger = subscribe(cluster, new_driver()), subscribe(cluster, new_driver()), new_driver()
    forger.pid, forger.id = driver.pid, driver.id
    with paused(cluster.master):
        forger.post("TEARDOWN")
        forger.whole_id = other.whole_id
        forger.post("TEARDOWN")
        forger.send("UnregisterFrameworkMessage", framework_id=ident(driver.id))
        reconcile(driver, ["last"])
    becomes(lambda: answered(driver), ["last"])
    assert len(refusals(cluster.master, driver)) == 3
    assert cluster.master.frameworks()[driver.id]["connected"]


def test_the_token_is_shown_to_nobody(cluster, new_driver):
    driver = subscribe(cluster, new_driver())
    headers = {"Content-Type": "application/json", "Accept": "application/x-protobuf"}
    state = cluster.master.request("POST", "/api/v1", b'{"type": "GET_STATE"}', headers).body
    assert driver.id.encode() in state
    assert driver.whole_id[-16:] not in state


def test_an_unproven_subscription_needs_a_driver_and_harms_nobody(cluster, new_driver):
    victim, waiting = subscribe(cluster, new_driver(failover_timeout=600)), new_driver()
    authenticate(cluster, waiting)

    def is_refused(pid, **info):
        forger = new_driver(**info)
        forger.pid = pid
        before = len(refusals(cluster.master, forger))
        with paused(cluster.master):
            forger.ask_to_subscribe(force=True)
        return eventually(lambda: len(refusals(cluster.master, forger)) > before)

    known = cluster.master.frameworks().keys()
    for address in (cluster.master.address, waiting.pid.partition("@")[2]):
        assert is_refused(f"scheduler-{uuid.uuid4()}@{address}")
    assert is_refused(victim.pid, id=ident(victim.id), failover_timeout=600)
    assert is_refused(waiting.pid, id=ident(victim.id), failover_timeout=600)
    assert victim.seen("FrameworkErrorMessage") == []
    victim.close()
    becomes(lambda: cluster.master.frameworks()[victim.id]["connected"], False)
    assert is_refused(waiting.pid, id=ident(victim.id), failover_timeout=0)
    assert cluster.master.frameworks().keys() <= known
    subscribe(cluster, new_driver(id=ident(victim.id), failover_timeout=600), force=True)


def test_only_the_driver_reaches_its_executors(cluster, new_driver):
    agent, driver, forger = cluster.add_agent(), subscribe(cluster, new_driver()), new_driver()
    driver.run(agent, "task")
    forger.pid = driver.pid
    names = {"framework_id": ident(driver.id), "slave_id": ident(agent.id), "executor_id": ident("executor")}
    texts = [b"%d" % it for it in range(CALLS)]
    with paused(agent):
        for sender, text in [(forger, b"forged"), *((driver, it) for it in texts)]:
            sender.send("FrameworkToExecutorMessage", f"slave(1)@{agent.address}", **names, data=encode(text))
    becomes(lambda: [decode(it["data"]) for it in driver.seen("ExecutorToFrameworkMessage")], texts)
    assert len(refusals(agent, driver)) == 1
