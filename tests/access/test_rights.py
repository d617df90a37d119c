"""Every endpoint, call and command, as each kind of user, on real daemons with TLS.

The owner and the other user share a role and an account, so only her name tells whose the task is. `test_table.py` does
the same for daemons without credentials and for principals of a credentials file.
"""

import contextlib
import http.client
import json
import subprocess
from base64 import b64encode
from types import SimpleNamespace

import pytest

from harness.cluster import OFFERD, USER
from harness.messages import ident
from harness.waiting import TIMEOUT
from offerd.cli import main
from offerd.cli.commands import COMMANDS
from offerd.daemons.agent import access as agent_access
from offerd.daemons.master import access as master_access
from offerd.wire.proto import agent_pb2, executor_pb2, master_pb2, scheduler_pb2
from tls.site import FIRST, Site

from .samples import request_for, samples

TASK = "confidential"  # The name of the owner's task, which also prints it.
IN, SEES = "admitted", "is shown the task"  # A request that is admitted may still fail for what it says.
CALLERS = ("admin", "owner", "other", "viewer", "agent", "stranger")

PUBLIC = (IN, IN, IN, IN, IN, IN)
ANY_USER = (IN, IN, IN, IN, 401, 401)
WORK = (SEES, SEES, IN, SEES, 401, 401)
VIEWERS = (IN, 403, 403, IN, 401, 401)
NO_VIEWER = (IN, IN, IN, 403, 401, 401)
OWNER = (IN, IN, 403, 403, 401, 401)
OWNER_READS = (SEES, SEES, 403, 403, 401, 401)
ADMIN = (IN, 403, 403, 403, 401, 401)


def table(rows):
    return {name.strip(): expected for names, expected in rows.items() for name in names.split(",")}


def differences(found, expected):
    return "".join(f"\n{name}: {it}, and not {expected[name]}" for name, it in found.items() if it != expected[name])


COMMON_ROUTES = {
    "/health, /version": PUBLIC,
    "POST /api/v1, /metrics": ANY_USER,
    "/state": WORK,
    "/flags": VIEWERS,
    "/logging/toggle": ADMIN,
}
ROUTES = {
    "master": COMMON_ROUTES
    | {
        "/, /offerd/web, /redirect": PUBLIC,
        "/offerd/session, POST /offerd/session/begin, POST /offerd/session/move, POST /offerd/session/end": PUBLIC,
        "/offerd/may": ANY_USER,
        "/state-summary, /frameworks, /tasks, /roles, /metrics/snapshot, /metrics, /offerd/why": WORK,
        "/offerd/task, /offerd/tasks, /offerd/framework, /offerd/frameworks": WORK,
        "/offerd/usage, /offerd/usage.csv, /offerd/task-use": ANY_USER,
        "/slaves, /weights, /quota, /maintenance/status, /maintenance/schedule, /files/debug": ANY_USER,
        "/offerd/overview, /offerd/history, /offerd/agent, /offerd/agents, /offerd/agent-map": ANY_USER,
        "/offerd/offer-holders": ANY_USER,
        "/offerd/jobs, /offerd/offers, /offerd/requests, /offerd/roles, /registrar(1)/registry": ANY_USER,
        "/offerd/whoami, /offerd/token, /offerd/agent-metrics, POST /api/v1/scheduler": ANY_USER,
        "/offerd/sandbox/browse, /files/browse, /files/read, /files/download": NO_VIEWER,
        "/offerd/sandbox/read, /offerd/sandbox/text, /offerd/sandbox/download": (SEES, SEES, IN, 403, 401, 401),
        "POST /teardown, POST /offerd/kill": OWNER,
        "PUT /weights, POST /quota, DELETE /quota/db": ADMIN,
        "POST /reserve, POST /unreserve, POST /create-volumes, POST /destroy-volumes": ADMIN,
        "POST /maintenance/schedule, POST /machine/down, POST /machine/up": ADMIN,
        "/offerd/users, POST /offerd/users/add, POST /offerd/users/change, POST /offerd/users/revoke": ADMIN,
        "POST /offerd/invite": ADMIN,
        "POST /offerd/join": (403,) * 6,
        "POST /offerd/uploads/keep, POST /offerd/uploads/piece": NO_VIEWER,
        "POST /offerd/uploads/copy": PUBLIC,
    },
    "agent": COMMON_ROUTES
    | {
        "/metrics/snapshot": ANY_USER,
        "/containers, /monitor/statistics, /files/debug": WORK,
        "/files/browse, /files/read, /files/download, /offerd/archive": OWNER_READS,
        "/offerd/logs, POST /offerd/log-sizes": OWNER,
        "POST /api/v1/resource_provider": NO_VIEWER,
        "POST /api/v1/executor": (401,) * 6,
    },
}
COMMON_CALLS = {
    "UNKNOWN, GET_HEALTH, GET_VERSION, GET_LOGGING_LEVEL, GET_OPERATIONS": ANY_USER,
    "GET_STATE, GET_FRAMEWORKS, GET_TASKS": WORK,
    "GET_FLAGS": VIEWERS,
    "SET_LOGGING_LEVEL": ADMIN,
}
CALLS = {
    "master": COMMON_CALLS
    | {
        "SUBSCRIBE, GET_METRICS, GET_ROLES": WORK,
        "GET_EXECUTORS, GET_AGENTS, GET_WEIGHTS, GET_QUOTA, GET_MASTER": ANY_USER,
        "GET_MAINTENANCE_STATUS, GET_MAINTENANCE_SCHEDULE": ANY_USER,
        "LIST_FILES, READ_FILE": NO_VIEWER,
        "TEARDOWN": OWNER,
        "UPDATE_WEIGHTS, UPDATE_QUOTA, SET_QUOTA, REMOVE_QUOTA": ADMIN,
        "RESERVE_RESOURCES, UNRESERVE_RESOURCES, CREATE_VOLUMES, DESTROY_VOLUMES, GROW_VOLUME, SHRINK_VOLUME": ADMIN,
        "UPDATE_MAINTENANCE_SCHEDULE, START_MAINTENANCE, STOP_MAINTENANCE": ADMIN,
        "DRAIN_AGENT, DEACTIVATE_AGENT, REACTIVATE_AGENT, MARK_AGENT_GONE": ADMIN,
    },
    "agent": COMMON_CALLS
    | {
        "GET_EXECUTORS, GET_CONTAINERS": WORK,
        "GET_AGENT, GET_METRICS, GET_RESOURCE_PROVIDERS": ANY_USER,
        "LIST_FILES": OWNER_READS,
        "READ_FILE, ATTACH_CONTAINER_INPUT, ATTACH_CONTAINER_OUTPUT, LAUNCH_NESTED_CONTAINER_SESSION": OWNER,
        "LAUNCH_CONTAINER, WAIT_CONTAINER, KILL_CONTAINER, REMOVE_CONTAINER": OWNER,
        "LAUNCH_NESTED_CONTAINER, WAIT_NESTED_CONTAINER, KILL_NESTED_CONTAINER, REMOVE_NESTED_CONTAINER": OWNER,
        "ADD_RESOURCE_PROVIDER_CONFIG, UPDATE_RESOURCE_PROVIDER_CONFIG, REMOVE_RESOURCE_PROVIDER_CONFIG": ADMIN,
        "MARK_RESOURCE_PROVIDER_GONE, PRUNE_IMAGES": ADMIN,
    },
}

# For a command, the outcome is success, success that shows the task, a refusal, or that it finds no such thing.
OK, NO, HIDDEN = "succeeds", "is refused", "finds nothing"
READS, CHANGES = (OK, OK, OK, OK, NO, NO), (OK, NO, NO, NO, NO, NO)
LISTS_WORK = (SEES, SEES, OK, SEES, NO, NO)
ENTERS = (SEES, SEES, HIDDEN, NO, NO, NO)
ENDS = (OK, OK, HIDDEN, NO, NO, NO)
COMMAND_LINES = {
    "run --cpus 0.1 --mem 32 true": (OK, OK, OK, NO, NO, NO),
    "ps": LISTS_WORK,
    "frameworks": LISTS_WORK,
    f"why {TASK}": (SEES, SEES, HIDDEN, SEES, NO, NO),
    f"logs {TASK}": ENTERS,
    f"cp {TASK}:stdout {{scratch}}.copy": (OK, OK, HIDDEN, NO, NO, NO),
    f"exec {TASK} -- echo {TASK}": ENTERS,
    "kill spare --yes": ENDS,
    "teardown spare --yes": ENDS,
    **dict.fromkeys(("submit --cpus 0.1 --mem 32 true", "apply {scratch}.toml"), (OK, OK, OK, NO, NO, NO)),
    **dict.fromkeys(("jobs", "services", "schedules"), LISTS_WORK),
    **dict.fromkeys(("wait once", "endpoints idle", "why once"), (OK, OK, HIDDEN, OK, NO, NO)),
    "logs once": ENTERS,
    **dict.fromkeys(("cancel unplaced --yes", "resubmit unplaced", "trigger unplaced", "remove doomed --yes"), ENDS),
    **dict.fromkeys(("scale idle 0", "rollback idle", "pause unplaced", "resume unplaced"), ENDS),
    **dict.fromkeys(("roles", "quota", "weights", "reserve", "volumes", "agents", "whoami", "usage"), READS),
    "simulate --from-master --full-load --until 1s": READS,
    "import --from {master} --work_dir {scratch}": READS,
    "quota team --limit cpus:100": CHANGES,
    "weights team=2": CHANGES,
    "reserve {idle} team cpus:0.1": CHANGES,
    "unreserve {idle} team --yes": CHANGES,
    "volumes {idle} --create {caller} --role team --size 1": (OK, OK, OK, NO, NO, NO),
    "user list": CHANGES,
    "user add new --json": CHANGES,
    "user set new --privileged": CHANGES,
    "user revoke new --yes": CHANGES,
    "invite 192.0.2.9": CHANGES,
    "deactivate {idle}": CHANGES,
    "drain {idle} --yes": CHANGES,
    "reactivate {idle}": CHANGES,
    "mark-gone {idle} --yes": CHANGES,
}
WITHOUT_LOGIN = {"local", "master", "agent", "init-security", "join", "registry", "jvm-classpath", "completion"}
OWNERS_WORK = f"""
job.once = {{ command = ["echo", "{TASK}"], cpus = 0.1, constraints = ["hostname={FIRST}"] }}
job.unplaced = {{ command = ["true"], cpus = 1000, overlap = true }}
job.{TASK}-job = {{ command = ["true"], cpus = 1000 }}
service.{TASK}-service = {{ command = ["true"], count = 0 }}
service.idle = {{ command = ["true"], count = 0 }}
service.doomed = {{ command = ["true"], count = 0 }}
"""


class Callers:
    """The six callers, the owner's running task, and the requests that each caller makes."""

    def __init__(self, site):
        self.site, team = site, ("--roles", "team", "--run-as", USER)
        options = {"admin": ["--admin"], "owner": team, "other": team, "viewer": ["--viewer"]}
        self.logins = {name: site.add_user(f"the-{name}", *it) for name, it in options.items()}
        self.logins |= {"agent": ":".join((site.keys / "agents" / FIRST / "credential").read_text().split())}
        self.task = self.start_task(TASK)
        agents = {it["url"].rpartition("/")[2]: it["id"] for it in json.loads(site.run("agents", "--json"))}
        self.agent_id, self.idle_id = agents[site.first.address], agents[site.second.address]
        # The agent and the stranger get no token, and show the agent what they showed the master.
        self.tokens = {name: site.login(self.logins[name], site.first)["token"] for name in options}
        [container] = json.loads(self.ask("admin", "agent", "GET", "/containers")[1])
        self.container = ident(container["container_id"])
        self.sandbox = f"/frameworks/{self.task['framework_id']}/executors/{container['executor_id']}/runs/latest"

    def start_task(self, name):
        where, script = f"--constraint=hostname={FIRST}", f"echo {name}; exec sleep 600"
        job = self.site.spawn("run", f"--name={name}", "--cpus=0.1", where, "sh", "-c", script, user="the-owner")
        assert job.stdout.readline() == f"{name}\n"
        return json.loads(self.site.run("ps", "--json", "--state=running", f"--search={name}"))[0]

    def open(self, caller, mode, method, path, body=b"", **headers):
        daemon = self.site.master if mode == "master" else self.site.first
        if mode == "agent" and caller in self.tokens:
            headers["Authorization"] = f"Bearer {self.tokens[caller]}"
        elif caller in self.logins:
            headers["Authorization"] = f"Basic {b64encode(self.logins[caller].encode()).decode()}"
        connection = http.client.HTTPSConnection(daemon.address, timeout=TIMEOUT, context=self.site.tls)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        # With `Via`, the tests' Unix user counts for nothing, as if the caller were on another machine.
        connection.request(method, path, body, {"Content-Type": "application/json", "Via": "1.1 test"} | headers)
        return connection

    def ask(self, *request, **headers):
        """The status and the body or, of a stream, its first record."""
        with contextlib.closing(self.open(*request, **headers)) as connection, connection.getresponse() as response:
            is_stream = request[-1] == {"type": "SUBSCRIBE", "subscribe": {}} or "recordio" in str(response.headers)
            if is_stream and response.status == 200:
                return 200, response.read(int(response.readline() or 0))
            return response.status, response.read()

    @contextlib.contextmanager
    def framework(self, caller="owner"):
        """Subscribe. Yields the first event and the stream's ID."""
        info = {"name": "raw", "user": "root", "failover_timeout": 1}
        call = {"type": "SUBSCRIBE", "subscribe": {"framework_info": info}}
        with contextlib.closing(self.open(caller, "master", "POST", "/api/v1/scheduler", call)) as connection:
            response = connection.getresponse()
            event = json.loads(response.read(int(response.readline()))) if response.status == 200 else None
            yield event, response

    def payloads(self, caller, victim):
        """`samples`, aimed at the owner's task. The calls on containers name one inside it, which does not exist."""
        found = samples(SimpleNamespace(victim=victim, agent=SimpleNamespace(id=self.agent_id)), f"the-{caller}")
        inside = {"container_id": ident("absent") | {"parent": self.container}}
        found["others"] |= inside
        launch = {"container_id": ident(f"by-{caller}") | {"parent": self.container}, "command": {"value": "true"}}
        return found | {
            "LIST_FILES": {"path": self.sandbox},
            "READ_FILE": {"path": f"{self.sandbox}/stdout", "offset": 0},
            "ATTACH_CONTAINER_INPUT": inside | {"type": "CONTAINER_ID"},
            **dict.fromkeys(("LAUNCH_CONTAINER", "LAUNCH_NESTED_CONTAINER", "LAUNCH_NESTED_CONTAINER_SESSION"), launch),
        }

    def query(self, path):
        task, is_file = self.task, path.endswith(("read", "text", "download"))
        if path.startswith(("/offerd/sandbox", "/offerd/task-use")):
            return f"id={task['id']}&path={'stdout' * is_file}"
        by_kind = {"task": task["id"], "framework": task["framework_id"], "agent": self.agent_id}
        if (kind := path.removeprefix("/offerd/")) in by_kind:
            return f"id={by_kind[kind]}"
        if kind in ("token", "agent-metrics"):
            return f"agent={self.site.first.address}"
        return f"name={TASK}&offset=0&path={self.sandbox}{'/stdout' * is_file}"

    def verdict(self, status, body):
        assert status != 500
        is_shown = status == 200 and any(it.encode() in body for it in (TASK, self.task["framework_id"]))
        return status if status in (401, 403) else SEES if is_shown else IN


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("rights")) as site:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MESOS_RESOURCES", "cpus:4;mem:1024;disk(db):64;disk(team):64")
            site.start()
        yield Callers(site)


@pytest.mark.parametrize("mode", ["master", "agent"])
@pytest.mark.parametrize("kind", ["routes", "calls"])
def test_http(callers, mode, kind):
    def ask(caller, name):
        with callers.framework() if "teardown" in name.lower() else contextlib.nullcontext([None]) as (event, *_):
            victim = event["subscribed"]["framework_id"]["value"] if event else callers.task["framework_id"]
            payloads = callers.payloads(caller, victim)
            if any(verb in name.lower() for verb in ("unreserve", "destroy", "grow", "shrink")):
                payloads = callers.payloads("admin", victim)  # A user may change what she has made herself.
            if "destroy" in name.lower():  # Only a volume that exists is put to the evaluator.
                create = {"type": "CREATE_VOLUMES", "create_volumes": payloads["CREATE_VOLUMES"]}
                callers.ask("admin", "master", "POST", "/api/v1", create)
            if kind == "routes":
                method, target, body = request_for(name, payloads)
                if (path := target.partition("?")[0]) == "/offerd/join":
                    body = {"hosts": ["192.0.2.9"], "secret": "wrong", "public_key": ""}
                return callers.verdict(*callers.ask(caller, mode, method, f"{path}?{callers.query(path)}", body))
            fields = {} if name == "SUBSCRIBE" else payloads.get(name, payloads["others"])
            return callers.verdict(*callers.ask(caller, mode, "POST", "/api/v1", {"type": name, name.lower(): fields}))

    expected = table((ROUTES if kind == "routes" else CALLS)[mode])
    found = {name: tuple(reversed([ask(caller, name) for caller in reversed(CALLERS)])) for name in expected}
    assert not (wrong := differences(found, expected)), wrong


def test_calls_of_schedulers(callers):
    """A framework takes calls only from its own principal, even if another has its stream's ID."""
    with callers.framework() as (event, response):
        stream = {"Mesos-Stream-Id": response.headers["Mesos-Stream-Id"]}
        names = sorted(set(scheduler_pb2.Call.Type.keys()) - {"SUBSCRIBE"}, key=lambda name: name == "TEARDOWN")
        for name in names:
            call = {"type": name, "framework_id": event["subscribed"]["framework_id"]}
            answers = [callers.ask(it, "master", "POST", "/api/v1/scheduler", call, **stream) for it in CALLERS[::-1]]
            found = tuple(callers.verdict(*it) for it in answers)[::-1]
            assert found[1:] == (IN, 403, 403, 401, 401), name
            assert found[0] == 403 or name == "TEARDOWN"
    outcomes = []
    for caller in CALLERS:
        with callers.framework(caller) as (event, response):
            outcomes.append(event["type"] if event else response.status)
    assert outcomes == ["SUBSCRIBED", "SUBSCRIBED", "SUBSCRIBED", "ERROR", 401, 401]


def test_calls_of_executors(callers):
    named = {"framework_id": ident(callers.task["framework_id"]), "executor_id": ident("e")}
    for name in executor_pb2.Call.Type.keys():  # noqa: SIM118
        answers = (callers.ask(it, "agent", "POST", "/api/v1/executor", {"type": name} | named) for it in CALLERS)
        assert {status for status, _ in answers} <= {401, 403}, name


def test_commands(callers, monkeypatch, capfd, tmp_path):
    site, found = callers.site, {}
    monkeypatch.setenv("OFFERD_MASTER", f"https://{site.master.address}")
    monkeypatch.setenv("OFFERD_CA_FILE", str(site.keys / "ca" / "ca.pem"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def run(caller, line):
        for variable, value in zip(("PRINCIPAL", "SECRET"), callers.logins.get(caller, ":").split(":"), strict=True):
            monkeypatch.setenv(f"OFFERD_{variable}", value)
        places = {"idle": callers.idle_id, "master": f"https://{site.master.address}", "scratch": tmp_path / caller}
        words = line.format(caller=caller, **places).split()
        # The commands run in this process, to be quick, except the one that sets up the process's logging.
        status = subprocess.call([*OFFERD, *words]) if words[0] == "simulate" else main(words)
        shown, error = capfd.readouterr()
        if not status or "has not ended" in error or "no earlier version" in error:  # Those are said only if admitted.
            return SEES if TASK in shown else OK
        is_refused = any(words in error for words in ("answered 401", "Not authorized"))
        return NO if is_refused else HIDDEN if status == 5 or "no task" in error or "no job" in error else error

    (work := tmp_path / "work.toml").write_text(OWNERS_WORK)
    for caller in CALLERS:
        (tmp_path / f"{caller}.toml").write_text(f'service.of-{caller} = {{ command = ["true"], count = 0 }}')
    for line in COMMAND_LINES:
        outcomes = []
        for caller in reversed(CALLERS):
            if "spare" in line and caller in ("stranger", "admin"):
                callers.start_task("spare")
            if (line, caller) in (("jobs", "stranger"), ("remove doomed --yes", "admin")):
                run("owner", f"apply {work}")
            outcomes.insert(0, run(caller, line))
        found[line] = tuple(outcomes)
    assert not (wrong := differences(found, COMMAND_LINES)), wrong


def test_nothing_is_missing_from_the_tables():
    for mode, access, schema in (("master", master_access, master_pb2), ("agent", agent_access, agent_pb2)):
        paths = {route.rpartition(" ")[2].removesuffix("/db").removesuffix("/") for route in table(ROUTES[mode])}
        assert paths == {path.removeprefix("GET ") for path in access.ROUTES}
        assert table(CALLS[mode]).keys() == set(schema.Call.Type.keys())
    assert {line.split()[0] for line in COMMAND_LINES} | WITHOUT_LOGIN == COMMANDS.keys()
