"""Every endpoint, call and libprocess message, against every kind of caller."""

import contextlib
from types import SimpleNamespace

import pytest

from harness import wire
from harness.cluster import Cluster
from harness.messages import ident
from offerd.agent.protocol import messages
from offerd.daemons.agent import access as agent_access
from offerd.daemons.agent import senders as agent_senders
from offerd.daemons.master import access as master_access
from offerd.daemons.master.v0 import senders as master_senders
from offerd.jobs import api as jobs_api
from offerd.wire.proto import acls_pb2, agent_pb2, executor_pb2, master_pb2, scheduler_pb2

from .people import ADMIN, ANY, MALLORY, only
from .samples import request_for, samples

IN = "admitted"  # The request may still fail for what it says.
# For another user of the machine where there are no credentials; then, where there are, for that user without any,
# with a wrong secret, and as a principal whom the ACLs allow nothing.
PUBLIC = (IN, IN, IN, IN)
FILTERED = (IN, 401, 401, IN)
READ_BY_ACL = (IN, 401, 401, 403)
CHANGE = (403, 401, 401, 403)
ANY_PRINCIPAL = (403, 401, 401, IN)  # Nothing comes of it, or the ACLs answer in another way.

FILES = ("/files/browse", "/files/read", "/files/download")
COMMON_ROUTES = {
    "/health": PUBLIC,
    "/version": PUBLIC,
    "POST /api/v1": FILTERED,
    "/state": FILTERED,
    "/flags": READ_BY_ACL,
    "/metrics/snapshot": READ_BY_ACL,
    "/metrics": READ_BY_ACL,
    "/files/debug": READ_BY_ACL,
    "/logging/toggle": CHANGE,
}
ROUTES = {
    "master": COMMON_ROUTES
    | {"/": PUBLIC, "/redirect": PUBLIC, "/maintenance/status": READ_BY_ACL, "/maintenance/schedule": READ_BY_ACL}
    | dict.fromkeys(("/state-summary", "/frameworks", "/slaves", "/tasks", "/roles", "/weights", "/quota"), FILTERED)
    | dict.fromkeys(("/offerd/why", "/registrar(1)/registry"), FILTERED)
    | {f"/offerd/{name}": FILTERED for name in ("overview", "history", "agent-map", "offers", "requests", "roles")}
    | {"/offerd/offer-holders": FILTERED}
    | dict.fromkeys(("/offerd/usage", "/offerd/usage.csv", "/offerd/task-use"), FILTERED)
    | {f"/offerd/{name}{many}": FILTERED for name in ("task", "agent", "framework") for many in ("", "s")}
    | {"/offerd/web": PUBLIC, "/offerd/whoami": FILTERED, "/offerd/users": READ_BY_ACL}
    | {"/offerd/session": PUBLIC, "/offerd/may": FILTERED}
    | {f"POST /offerd/session/{verb}": PUBLIC for verb in ("begin", "move", "end")}
    | {"/offerd/token": FILTERED, "/offerd/agent-metrics": READ_BY_ACL}
    | {"POST /offerd/invite": CHANGE, "POST /offerd/join": PUBLIC}
    | {f"POST /offerd/uploads/{name}": ANY_PRINCIPAL for name in ("keep", "piece")}
    | {"POST /offerd/uploads/copy": PUBLIC}
    | {f"/offerd/jobs{path}": FILTERED for path in jobs_api.READS}
    | {f"POST /offerd/jobs{path}": ANY_PRINCIPAL for path in jobs_api.CHANGES}  # Rights are applied by job.
    | {f"POST /offerd/users/{verb}": CHANGE for verb in ("add", "change", "revoke")}
    | {f"/offerd/sandbox/{name}": ANY_PRINCIPAL for name in ("browse", "read", "text", "download")}
    | dict.fromkeys((*FILES, "POST /api/v1/scheduler"), ANY_PRINCIPAL)
    | dict.fromkeys(("PUT /weights", "POST /quota", "DELETE /quota/db", "POST /teardown", "POST /offerd/kill"), CHANGE)
    | dict.fromkeys(("POST /reserve", "POST /unreserve", "POST /create-volumes", "POST /destroy-volumes"), CHANGE)
    | dict.fromkeys(("POST /maintenance/schedule", "POST /machine/down", "POST /machine/up"), CHANGE),
    "agent": COMMON_ROUTES
    | dict.fromkeys(("/containers", "/monitor/statistics"), READ_BY_ACL)
    | dict.fromkeys((*FILES, "/offerd/logs", "/offerd/archive", "POST /offerd/log-sizes"), CHANGE)
    | {"POST /api/v1/resource_provider": ANY_PRINCIPAL, "POST /api/v1/executor": (403, 403, 403, 403)},
}
COMMON_CALLS = {
    "UNKNOWN GET_HEALTH GET_VERSION GET_LOGGING_LEVEL": FILTERED,
    "GET_STATE GET_FRAMEWORKS GET_EXECUTORS GET_TASKS GET_OPERATIONS": FILTERED,
    "GET_FLAGS GET_METRICS": READ_BY_ACL,
    "SET_LOGGING_LEVEL": CHANGE,
}
CALLS = {
    "master": COMMON_CALLS
    | {
        "GET_AGENTS GET_ROLES GET_WEIGHTS GET_QUOTA GET_MASTER SUBSCRIBE": FILTERED,
        "GET_MAINTENANCE_STATUS GET_MAINTENANCE_SCHEDULE": READ_BY_ACL,
        "LIST_FILES READ_FILE": ANY_PRINCIPAL,
        "UPDATE_WEIGHTS UPDATE_QUOTA SET_QUOTA REMOVE_QUOTA TEARDOWN": CHANGE,
        "RESERVE_RESOURCES UNRESERVE_RESOURCES CREATE_VOLUMES DESTROY_VOLUMES GROW_VOLUME SHRINK_VOLUME": CHANGE,
        "UPDATE_MAINTENANCE_SCHEDULE START_MAINTENANCE STOP_MAINTENANCE": CHANGE,
        "DRAIN_AGENT DEACTIVATE_AGENT REACTIVATE_AGENT MARK_AGENT_GONE": CHANGE,
    },
    "agent": COMMON_CALLS
    | {
        "GET_AGENT GET_CONTAINERS GET_RESOURCE_PROVIDERS": FILTERED,
        "LIST_FILES READ_FILE PRUNE_IMAGES ATTACH_CONTAINER_INPUT ATTACH_CONTAINER_OUTPUT": CHANGE,
        "LAUNCH_CONTAINER WAIT_CONTAINER KILL_CONTAINER REMOVE_CONTAINER LAUNCH_NESTED_CONTAINER_SESSION": CHANGE,
        "LAUNCH_NESTED_CONTAINER WAIT_NESTED_CONTAINER KILL_NESTED_CONTAINER REMOVE_NESTED_CONTAINER": CHANGE,
        "ADD_RESOURCE_PROVIDER_CONFIG UPDATE_RESOURCE_PROVIDER_CONFIG REMOVE_RESOURCE_PROVIDER_CONFIG": CHANGE,
        "MARK_RESOURCE_PROVIDER_GONE": CHANGE,
    },
}
# By who may send them.
MESSAGES = {
    "agent to master": "RegisterSlave ReregisterSlave UnregisterSlave PongSlave UpdateSlave UpdateOperationStatus "
    "StatusUpdate ExecutorToFramework ExitedExecutor ReadUpload",
    "driver to master": "Call RegisterFramework ReregisterFramework DeactivateFramework UnregisterFramework "
    "LaunchTasks KillTask StatusUpdateAcknowledgement ReconcileTasks ReviveOffers ResourceRequest FrameworkToExecutor",
    "stranger to master": "Authenticate",
    "stranger to authenticator": "AuthenticationStart AuthenticationStep",
    "master to agent": "SlaveRegistered SlaveReregistered Shutdown DrainSlave RunTask RunTaskGroup KillTask PingSlave "
    "UpdateFramework FrameworkToExecutor ShutdownExecutor ShutdownFramework StatusUpdateAcknowledgement "
    "ApplyOperation CheckpointResources AcknowledgeOperationStatus ReconcileOperations CancelDrain "
    "RegistrationRefused",
    "authenticator to agent": "AuthenticationMechanisms AuthenticationStep AuthenticationCompleted "
    "AuthenticationFailed AuthenticationError",
    "executor to agent": "RegisterExecutor ReregisterExecutor StatusUpdate ExecutorToFramework",
}


def message_names(*routes):
    words = (word for route in routes for word in MESSAGES[route].split())
    return {"mesos.scheduler.Call" if word == "Call" else f"mesos.internal.{word}Message" for word in words}


def calls_of(mode):
    return {name: expected for names, expected in CALLS[mode].items() for name in names.split()}


def verdict(status):
    assert status != 500
    return status if status in (401, 403) else IN


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("closed"))) as cluster:
        cluster.agent = cluster.add_agent()
        yield cluster


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    lists = [field for field in acls_pb2.ACLs.DESCRIPTOR.fields if field.message_type]
    acls = {it.name: [{"principals": only("admin"), it.message_type.fields[1].name: ANY}] for it in lists}
    acls["permissive"] = False
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("secured"))) as cluster:
        everyone = cluster.file("everyone", "\n".join(map(" ".join, (ADMIN, MALLORY))))
        cluster.start_master(auth=ADMIN, credentials=everyone, acls=acls)
        cluster.agent = cluster.add_agent(
            "cpus:1;mem:128;disk(db):64",
            credential=cluster.file("own", " ".join(ADMIN)),
            http_credentials=everyone,
            acls=acls,
        )
        yield cluster


def daemon_of(cluster, mode):
    return cluster.master if mode == "master" else cluster.agent


@pytest.mark.parametrize("mode", ["master", "agent"])
@pytest.mark.parametrize("kind", ["routes", "calls"])
def test_http(closed, secured, me, nobody, mode, kind):
    """The callers who are refused go first, and then what they aimed at is still there for those who are not."""
    closed.victim, secured.victim = closed.subscribe().id, secured.subscribe(auth=ADMIN).id
    table = ROUTES[mode] if kind == "routes" else calls_of(mode)

    def ask(user, cluster, auth, name):
        payloads, daemon = samples(cluster, auth[0] if auth else "admin"), daemon_of(cluster, mode)
        if kind == "routes":
            return verdict(user.ask(daemon, *request_for(name, payloads), auth))
        return verdict(user.call(daemon, name, auth, **payloads.get(name, payloads["others"])))

    found = {}
    for name in table:
        if is_about_a_volume := name in ("DESTROY_VOLUMES", "POST /destroy-volumes"):
            secured.master.post("CREATE_VOLUMES", **samples(secured, "admin")["CREATE_VOLUMES"])
        callers = None, ("admin", "wrong"), MALLORY
        found[name] = [ask(nobody, closed, None, name), *(ask(nobody, secured, it, name) for it in callers)]
        if is_about_a_volume:
            assert secured.master.post("DESTROY_VOLUMES", **samples(secured, "admin")["DESTROY_VOLUMES"]) == 202
    assert found == {name: list(expected) for name, expected in table.items()}
    assert closed.victim in closed.master.frameworks()
    assert secured.victim in secured.master.frameworks()
    assert {name: ask(me, closed, None, name) for name in table} == dict.fromkeys(table, IN)
    for name in table.keys() - {"POST /api/v1/executor"}:
        assert ask(nobody, secured, ADMIN, name) == IN, name


def test_calls_of_schedulers(closed, secured, nobody):
    for cluster, auth, expected in ((closed, None, [403]), (secured, ADMIN, [401, 401, 400])):
        framework = cluster.subscribe(auth=auth)
        stream = {"Mesos_Stream_Id": framework.headers["Mesos-Stream-Id"]}
        for name in scheduler_pb2.Call.Type.keys():  # noqa: SIM118
            body = {"type": name, "framework_id": ident(framework.id)}
            callers = [None, ("admin", "wrong"), MALLORY][: len(expected)]
            found = [nobody.ask(cluster.master, "POST", "/api/v1/scheduler", body, it, **stream) for it in callers]
            assert found == expected, name
        assert framework.post("REVIVE") == 202
    secured.connect(auth=MALLORY).take("ERROR")


def test_calls_of_executors(closed, secured, nobody):
    for name in executor_pb2.Call.Type.keys():  # noqa: SIM118
        body = {"type": name, "framework_id": ident("f"), "executor_id": ident("e")}
        for cluster, auth in ((closed, None), (secured, None), (secured, ADMIN)):
            assert nobody.ask(cluster.agent, "POST", "/api/v1/executor", body, auth) == 403, name


def test_messages_to_the_master(closed, secured, me, nobody, new_peer):
    owner, other = new_peer(closed, me), new_peer(closed, nobody)
    anonymous, wrong, mallory, admin = (new_peer(secured, nobody) for _ in range(4))
    assert not wrong.authenticate("admin", "wrong")
    assert mallory.authenticate(*MALLORY)
    assert admin.authenticate(*ADMIN)
    peers = (other, anonymous, wrong, mallory, admin, owner)
    for route, actor, expected in (
        ("agent to master", "master", [403, 403, 403, 403, IN, IN]),
        ("driver to master", "master", [403, 403, 403, IN, IN, IN]),
        ("stranger to master", "master", [403, IN, IN, IN, IN, IN]),
        ("stranger to authenticator", "crammd5-authenticator-session(1)", [403, IN, IN, IN, IN, IN]),
    ):
        for name in message_names(route):
            found = [verdict(it.transmit(name, b"\xff", it.master.replace("master", actor))) for it in peers]
            assert found == expected, name
    mallory.ask_to_subscribe()
    assert "register_frameworks" in mallory.error()
    admin.subscribe()


def test_messages_to_the_agent(closed, secured, me, nobody):
    """The master's own pass in every other test. Those of its authenticator find an actor only while it is asked."""
    for cluster in (closed, secured):
        agent, master = cluster.agent, f"master@{cluster.master.address}"
        for name in message_names("master to agent"):
            assert nobody.tell(agent, name, master) == 403, name
            assert me.tell(agent, name, master, source="127.0.0.2") == 403, name
            assert me.tell(agent, name, master) == 403, name
        for name in message_names("authenticator to agent"):
            assert nobody.tell(agent, name, master) == 403, name
            assert me.tell(agent, name, master, source="127.0.0.2") == 403, name
        named = b"\x0a\x03\x0a\x01f\x12\x03\x0a\x01e"
        assert nobody.tell(agent, "mesos.internal.RegisterExecutorMessage", f"e@{wire.HOST}:1", named) == 403
        for name in message_names("executor to agent"):
            assert nobody.tell(agent, name, f"e@{wire.HOST}:1") in (400, 403), name
            assert me.tell(agent, name, f"e@{wire.HOST}:1", source="127.0.0.2") == 403, name
        assert cluster.master.agents()[agent.id]["active"]


def test_nothing_is_missing_from_the_tables(closed):
    for mode, access, schema in (("master", master_access, master_pb2), ("agent", agent_access, agent_pb2)):
        paths = {route.rpartition(" ")[2].removesuffix("/db").removesuffix("/") for route in ROUTES[mode]}
        paths = {path for path in paths if not path.startswith("/offerd/jobs/")}  # One rule covers all of these.
        assert paths == {path.removeprefix("GET ") for path in access.ROUTES}
        assert calls_of(mode).keys() == access.CALLS.keys() == set(schema.Call.Type.keys())
        assert "has no rule of access" not in daemon_of(closed, mode).log.read_text()
    to_agent = [route for route in MESSAGES if route.endswith("to agent")]
    assert agent_senders.Senders(None, None).authorizers(messages.handlers(None)).keys() == message_names(*to_agent)
    authorizers = master_senders.Senders(None, None, SimpleNamespace(), None).authorizers()
    assert authorizers.keys() == message_names(*MESSAGES.keys() - set(to_agent))
