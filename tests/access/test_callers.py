"""Who is let in, and who speaks for whom."""

import contextlib
import socket
import time
from dataclasses import replace

import pytest

from harness import wire
from harness.cluster import Cluster
from harness.messages import cpus, encode, ident, mem
from harness.waiting import eventually
from offerd.daemons.agent.access import AgentAccess
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.flags import MasterFlags
from offerd.net.auth.executor_tokens import issue_token, read_token
from offerd.net.auth.login_tokens import TokenReader
from offerd.net.callers import ExecutorClaims, Peer, Realm
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto.scheduler_pb2 import Call

from .people import ADMIN, ALICE, MALLORY, User

KEY = "a key for tests"
CALL = "mesos.scheduler.Call"


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("closed"))) as cluster:
        cluster.start_master(hostname="Master.example")
        cluster.agent = cluster.add_agent(jwt_secret_key=cluster.file("key", KEY))
        yield cluster


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    limits = {"limits": [{"principal": "alice", "qps": 10, "capacity": 3}]}
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("secured"))) as cluster:
        cluster.start_master(
            credentials=cluster.file("everyone", "\n".join(map(" ".join, (ADMIN, ALICE, MALLORY)))),
            rate_limits=limits,
            firewall_rules={"disabled_endpoints": {"paths": ["/master/tasks"]}},
        )
        yield cluster


def access_for(mode, tmp_path, *arguments):
    (tmp_path / "secrets").write_text(" ".join(ADMIN))
    flags = [argument.replace("FILE", str(tmp_path / "secrets")) for argument in ("--work_dir=unused", *arguments)]
    if mode == "master":
        return MasterAccess(load_flags(MasterFlags, flags, {}))
    return AgentAccess(load_flags(AgentFlags, [*flags, "--master=127.0.0.1:1"], {}), TokenReader(str))


@pytest.mark.parametrize(
    ("flags", "of_a_stranger", "not_of_root"),
    [
        ("", "READ CALLS", ""),
        ("--no-authenticate_http_readwrite", "READ CALLS", ""),
        ("--allow_unauthenticated", "READ CALLS SANDBOX CHANGE SCHEDULER DRIVER AGENT", ""),
        ("--trusted_users=4321", "READ CALLS SANDBOX CHANGE SCHEDULER DRIVER AGENT", ""),
        ("--credentials=FILE", "", ""),
        ("--credentials=FILE --allow_unauthenticated", "", ""),
        ("--credentials=FILE --no-authenticate_http_readonly", "READ", ""),
        ("--credentials=FILE --no-authenticate_agents --authenticate_frameworks", "AGENT", "DRIVER"),
        ("--credentials=FILE --authenticate_http_readonly", "", "READ SANDBOX"),
        (
            "--credentials=FILE --authenticate_http_readwrite --authenticate_http_frameworks",
            "",
            "CALLS CHANGE SCHEDULER",
        ),
    ],
)
def test_what_the_flags_ask_of_whom(tmp_path, flags, of_a_stranger, not_of_root):
    authenticator = access_for("master", tmp_path, *flags.split()).authenticator
    stranger, root = (authenticator.identify(Peer(None, wire.HOST, uid), b"", b"").realms for uid in (4321, 0))
    assert {realm.name for realm in stranger - {Realm.PUBLIC}} == set(of_a_stranger.split())
    assert {realm.name for realm in authenticator.requirements.keys() - root} == set(not_of_root.split())


@pytest.mark.parametrize(
    ("mode", "flags", "remedy"),
    [
        ("master", "", "Give --credentials"),
        ("master", "--credentials=FILE --no-authenticate_agents", "Turn on --authenticate_agents"),
        ("agent", "--credential=FILE", "Give --http_credentials"),
        ("agent", "--http_credentials=FILE --no-require_peer_address_ip_match", "Turn on --require_peer"),
    ],
)
def test_an_open_port_stops_the_start(tmp_path, mode, flags, remedy):
    with pytest.raises(FlagError, match=f"{remedy}.*--allow_unauthenticated"):
        access_for(mode, tmp_path, *flags.split()).listen_on("0.0.0.0")
    access_for(mode, tmp_path, *flags.split(), "--allow_unauthenticated").listen_on("0.0.0.0")
    access_for(mode, tmp_path, "--credentials=FILE" if mode == "master" else "--http_credentials=FILE").listen_on(
        "0.0.0.0"
    )


def test_a_caller_that_has_hung_up_is_not_taken_for_root(closed, nobody):
    framework = closed.subscribe()
    form = f"frameworkId={framework.id}"
    closed.master.pause()
    with nobody.connect(closed.master.port) as link:
        link.sendall(f"POST /teardown HTTP/1.1\r\nContent-Length: {len(form)}\r\n\r\n{form}".encode())
    with nobody.connect(closed.master.port) as link:
        link.sendall(b"POST /master/a.Note HTTP/1.1\r\nLibprocess-From: gone@127.0.0.1:1\r\n\r\n")
    closed.master.resume()
    eventually(lambda: "an unidentified caller at 127.0.0.1" in closed.master.log.read_text())
    assert framework.post("TEARDOWN") == 202


def test_a_web_page_cannot_drive_a_daemon(closed, secured, me):
    master = closed.master
    for host in ("", "localhost:1", "LOCALHOST.", "127.0.0.1", "192.0.2.1:5050", "[::1]:5050", "master.example:5050"):
        assert me.ask(master, "GET", "/state", Host=host) == 200, host
    for host in ("evil.example", "localhost.evil.example:5050", "127.0.0.1.evil.example", "localhost:x"):
        assert me.ask(master, "GET", "/state", Host=host, Origin=f"http://{host}") == 403, host
        assert me.ask(secured.master, "GET", "/state", Host=host) == 401, host
        assert me.ask(secured.master, "GET", "/state", auth=ADMIN, Host=host) == 200, host
    for daemon, auth in ((master, None), (closed.agent, None), (secured.master, ADMIN)):
        assert me.ask(daemon, "GET", "/state", auth=auth, Origin=f"http://{daemon.address}") == 200
        for origin in ("http://evil.example", "null", "http://127.0.0.1:1"):
            assert me.ask(daemon, "GET", "/state", auth=auth, Origin=origin) == 403
    assert me.ask(master, "GET", "/logging/toggle?level=1&duration=1secs", Sec_Fetch_Site="cross-site") == 403


def test_a_page_under_another_name_changes_nothing_on_an_open_network(tmp_path):
    access = access_for("master", tmp_path, "--allow_unauthenticated")
    authenticator, peer = replace(access.authenticator, is_on_loopback=False), Peer(None, "192.0.2.7", None)
    own, rebound = (
        authenticator.identify_page(peer, {b"host": it}, None, False) for it in (b"192.0.2.1", b"a.example")
    )
    assert own.realms - rebound.realms == {Realm.CHANGE, Realm.SCHEDULER, Realm.DRIVER, Realm.AGENT}
    assert "--hostname" in str(authenticator.refusal(rebound, Realm.CHANGE))


def test_credentials_hold_for_one_request(secured, nobody):
    def status(authorization):
        link.sendall(b"HEAD /roles HTTP/1.1\r\n%b\r\n" % authorization)
        return link.recv(4096).split()[1]

    right, wrong = (f"Authorization: basic {encode(it)}\r\n".encode() for it in (b"admin:admin-secret", b"admin:"))
    with nobody.connect(secured.master.port) as link:
        assert [status(it) for it in (right, b"", right, wrong)] == [b"200", b"401", b"200", b"401"]
    shown = secured.master.log.read_text() + str(secured.master.get("/state"))
    assert "-secret" not in shown  # How each of them ends.
    assert encode(b"admin:admin-secret") not in shown


def test_an_endpoint_can_be_turned_off(secured, me):
    assert [me.ask(secured.master, "GET", it) for it in ("/tasks", "/master/tasks.json/", "/roles")] == [403, 403, 200]


def test_an_executor_speaks_only_for_itself(closed, me, nobody):
    agent, framework = closed.agent, closed.subscribe()
    for folder in (agent.log.parent, *agent.log.parents[1:3]):
        folder.chmod(folder.stat().st_mode | 0o111)
    command = {"value": "echo $MESOS_EXECUTOR_AUTHENTICATION_TOKEN; exec sleep 300"}
    executors = {user: {"executor_id": ident(user), "command": command | {"user": user}} for user in ("nobody", "root")}
    tasks = [framework.task(agent, name, resources=[cpus(1), mem(64)], executor=it) for name, it in executors.items()]
    framework.launch(agent, *tasks)
    stdout = f"/frameworks/{framework.id}/executors/nobody/runs/latest/stdout"

    def printed():
        response = agent.request("GET", f"/files/download?path={stdout}")
        return response.status == 200 and response.body.decode().strip()

    def beat(user, executor, token=None):
        call = {"type": "HEARTBEAT", "framework_id": ident(framework.id), "executor_id": ident(executor)}
        return user.ask(agent, "POST", "/api/v1/executor", call, token)

    token = eventually(printed)
    claims = read_token(KEY.encode(), token.encode())
    assert (beat(nobody, "nobody"), beat(nobody, "root")) == (202, 403)
    assert (beat(nobody, "nobody", token), beat(me, "root", token)) == (202, 403)
    assert beat(nobody, "nobody", issue_token(b"another key", claims)) == 401
    assert beat(nobody, "nobody", issue_token(KEY.encode(), ExecutorClaims(*claims[:2], "an earlier run"))) == 403
    assert token not in agent.log.read_text() + str(agent.get("/state"))

    [other] = (it["container_id"] for it in agent.get("/containers") if it["executor_id"] == "root")
    inside, elsewhere = (ident("c") | {"parent": ident(it)} for it in (claims.container_id, other))
    assert nobody.call(agent, "REMOVE_NESTED_CONTAINER", token, container_id=inside) == 200
    assert nobody.call(agent, "REMOVE_NESTED_CONTAINER", token, container_id=elsewhere) == 403
    as_root = {"value": "true", "user": "root"}
    assert nobody.call(agent, "LAUNCH_NESTED_CONTAINER", token, container_id=inside, command=as_root) == 403
    assert nobody.call(agent, "READ_FILE", token, path=stdout, offset=0) == 403

    for executor, expected in (("root", 403), ("nobody", 202)):
        hello = internal.RegisterExecutorMessage(framework_id=ident(framework.id), executor_id=ident(executor))
        with socket.create_server((wire.HOST, 0)) as port:
            pid = f"executor@{wire.HOST}:{port.getsockname()[1]}"
            assert nobody.tell(agent, hello.DESCRIPTOR.full_name, pid, hello.SerializeToString()) == expected
    framework.call("TEARDOWN")


def test_an_executor_is_admitted_as_the_user_that_its_image_chose(closed, nobody):
    """The task's command stands in for the engine, which gives that user the sandbox."""
    framework = closed.subscribe()
    executor = {"executor_id": ident("imaged"), "command": {"value": "chown nobody . && exec sleep 300"}}
    framework.launch(closed.agent, framework.task(closed.agent, "task", executor=executor))
    call = {"type": "HEARTBEAT", "framework_id": ident(framework.id), "executor_id": ident("imaged")}
    eventually(lambda: nobody.ask(closed.agent, "POST", "/api/v1/executor", call) == 202)
    framework.call("TEARDOWN")


def teardown_of(framework):
    return Call(type=Call.TEARDOWN, framework_id=ident(framework.id)).SerializeToString()


def test_a_sender_is_known_by_its_connection(closed, me, new_peer):
    master, agent, driver = closed.master, closed.agent, new_peer(closed, me).subscribe()
    leave = internal.UnregisterSlaveMessage(slave_id=ident(agent.id))
    assert me.tell(master, leave.DESCRIPTOR.full_name, f"slave(1)@{agent.address}", leave.SerializeToString()) == 403
    assert me.tell(master, CALL, driver.pid, teardown_of(driver)) == 403
    assert agent.id in master.agents()
    assert driver.id in master.frameworks()
    driver.drop_outbound()
    assert me.tell(master, CALL, driver.pid, teardown_of(driver), source="127.0.0.2") == 403
    assert driver.transmit(CALL, teardown_of(driver)) == 202


def test_only_the_senders_own_address_is_called_back(closed, me):
    hello = internal.RegisterFrameworkMessage(framework={"user": "root", "name": "elsewhere"})
    with socket.create_server(("127.0.0.3", 0)) as port:
        message = hello.DESCRIPTOR.full_name, f"scheduler@127.0.0.3:{port.getsockname()[1]}", hello.SerializeToString()
        assert me.tell(closed.master, *message) == 403
        assert "--no-require_peer_address_ip_match" in closed.master.log.read_text()
        port.settimeout(0.2)
        with pytest.raises(TimeoutError):
            port.accept()
        assert me.tell(closed.master, *message, source="127.0.0.3") == 202
        port.settimeout(None)
        port.accept()[0].close()


@pytest.mark.parametrize("is_authenticated", [True, False])
def test_a_credential_gives_no_right_to_anothers_pid(secured, me, nobody, new_peer, is_authenticated):
    victim, thief = new_peer(secured, nobody if is_authenticated else me), new_peer(secured, nobody)
    assert not is_authenticated or victim.authenticate(*ADMIN)
    victim.subscribe()
    own_pid, thief.pid = thief.pid, victim.pid
    thief.send("AuthenticateMessage", sender=own_pid, pid=victim.pid)
    authenticator = thief.take("AuthenticationMechanismsMessage")["sender"]
    thief.send("AuthenticationStartMessage", authenticator, own_pid, mechanism="CRAM-MD5")
    thief.answer_challenge(thief.take("AuthenticationStepMessage") | {"helper": own_pid}, *MALLORY)
    assert "in use by another" in thief.take("AuthenticationErrorMessage")["error"]
    assert thief.transmit(CALL, teardown_of(victim)) == 403
    assert victim.transmit(CALL, teardown_of(victim)) == 202
    assert victim.seen("FrameworkErrorMessage") == []


def test_calls_are_held_to_their_rate(secured, me, new_peer):
    framework, started = secured.subscribe(auth=ALICE), time.monotonic()
    for _ in range(4):
        framework.call("REVIVE")
    assert time.monotonic() - started > 0.25
    driver, unlimited = new_peer(secured, me, principal="alice").subscribe(), new_peer(secured, me).subscribe()
    body = b"".join(
        b"POST /master/%b HTTP/1.1\r\nLibprocess-From: %b\r\nContent-Length: %d\r\n\r\n%b"
        % (CALL.encode(), peer.pid.encode(), len(call), call)
        for peer in (unlimited, driver)
        for call in [Call(type=Call.REVIVE, framework_id=ident(peer.id)).SerializeToString()] * 10
    )
    driver.drop_outbound()
    unlimited.drop_outbound()
    with me.connect(secured.master.port) as link:
        link.sendall(body)
        assert "capacity(3) exceeded" in driver.error()
    assert unlimited.seen("FrameworkErrorMessage") == []


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X_Forwarded_For", "X_Real_IP"])
def test_a_proxied_request_lacks_the_trust_of_the_proxys_user(closed, secured, header):
    change, proxied = {"type": "UPDATE_WEIGHTS", "update_weights": {}}, {header: "192.0.2.7"}
    with contextlib.closing(User()) as trusted:
        for daemon, statuses in ((closed.master, [200, 403]), (secured.master, [200, 401])):
            assert [trusted.ask(daemon, "POST", "/api/v1", change, **it) for it in ({}, proxied)] == statuses
        assert trusted.ask(secured.master, "POST", "/api/v1", change, ADMIN, **proxied) == 200
        assert trusted.ask(closed.agent, "GET", "/files/browse?path=/", **proxied) == 403


def test_a_request_in_http_1_0_is_taken_for_a_proxys(closed):
    with contextlib.closing(User()) as trusted, trusted.connect(closed.agent.port) as link:
        link.sendall(b"GET /files/browse?path=/ HTTP/1.0\r\n\r\n")
        assert link.recv(12) == b"HTTP/1.1 403"


def test_a_caller_who_may_read_no_sandbox_sees_no_secret_of_an_executor(closed):
    framework = closed.subscribe()
    executor = framework.executor() | {"data": encode(b"hunter2")}
    executor["command"]["environment"] = {"variables": [{"name": "PASSWORD", "value": "hunter2"}]}
    executor["command"]["uris"] = [{"value": f"http://me:hunter3@{wire.HOST}:{closed.agent.port}/no?key=hunter3"}]
    closed.agent.pause()
    try:
        framework.launch(closed.agent, framework.task(closed.agent, "holder", executor=executor))
        eventually(lambda: closed.master.query("GET_EXECUTORS"))
        shown = closed.master.request("GET", "/state").body
        assert b"hunter2" in shown and b"hunter3" not in shown
        assert b"PASSWORD" in (shown := closed.master.request("GET", "/state", None, {"Via": "proxy"}).body)
        assert b"hunter" not in shown
    finally:
        closed.agent.resume()
    framework.update("holder")
    for daemon in (closed.master, closed.agent):
        headers = {"Via": "proxy", "Content-Type": "application/json"}
        shown = daemon.request("POST", "/api/v1", b'{"type": "GET_STATE"}', headers).body
        assert b"hunter" not in shown and encode(b"hunter2").encode() not in shown
    assert b"PASSWORD" in shown
