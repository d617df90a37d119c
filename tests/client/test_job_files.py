"""Job files: their mistakes, the ways in which they are saved, and the translation of Marathon's and Chronos's JSON."""

import json
from datetime import UTC, datetime

import pytest

from offerd import InvalidError, JobDefinition, JobFile
from offerd.client.workloads.files.job_file import MAX_FILE_BYTES
from offerd.wire.proto import mesos_pb2 as pb

HEAD = '''# Brackets [in] comments, and in strings, are no tables.
[job.extract]
command = ["sh", "-c", """
[service.fake]
mem = 'lots'
"""]

[service.web]
command = [
    "serve",  # ]
]
'''
MISTAKES = {
    "cuont = 3": "line 12, service.web.cuont: 'cuont' is not a setting of a service. Did you mean 'count'?",
    "replicas = 3": "line 12, service.web.replicas: 'replicas' is not a setting of a service. Did you mean 'count'?",
    "retries = 3": "line 12, service.web.retries: 'retries' is not a setting of a service. Only a job has it.",
    "count = '3'": "line 12, service.web.count: It must be a whole number, and not text in quotes.",
    "cpus = 1\nmem = 'lots'": "line 13, service.web.mem: 'lots' is not a size",
    "role = 'a b'": "line 12, service.web.role: Role 'a b'",
    "fetch = ['app.py']": "line 12, service.web.fetch: Tasks run on the agents",
    "health.http = '/'": "line 12, service.web.health: A `health` check by HTTP or TCP needs a port.",
    "[service.web.health]\ntcp = true\nintervall = 1": "line 14, service.web.health.intervall: 'intervall' is not a",
    "[service.web.health]\ntcp = true\ninterval = 'soon'": "line 14, service.web.health.interval: `interval` cannot",
    "[service.web.env]\nA = '1'\nB = 2\nC = 3": "line 14, service.web.env.B: It must be text in quotes",
    "\n[servce.db]": "line 13, servce: 'servce' is not a kind of table. Did you mean 'service'?",
    "[job.web]\ncommand = ['x']": "line 12, job.web: 'web' names both a service and a job.",
    "[job.a]\ncommand = ['x']\nafter = ['a']": "line 14, job.a.after: Jobs come after each other in a cycle: a after a",
    "[job.a]\ncommand = ['x']\nafter = ['extrct']": "line 14, job.a.after: No job 'extrct' is defined",
    "[job.a]\nschedule = '@daily'": "line 12, job.a: It needs a `command`",
    "health = { tcp = true, port = 1, failures = true }": "line 12, service.web.health.failures: A health check's",
    "health = { tcp = true, port = true }": "line 12, service.web.health.port: A check's `port` is a number",
    "[job.a]\ncommand = ['x']\nschedule = '@daily'\nstart = 9999-12-31T00:00:00": "line 15, job.a.start: `start`",
    "mem = 64M": "line 12: 'mem = 64M' is not valid TOML",
}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named_with_its_line(text, ending):
    with pytest.raises(InvalidError) as refusal:
        JobFile((HEAD + text).replace("\n", ending), "f.toml").check_after([])
    assert str(refusal.value).startswith(f"f.toml, {MISTAKES[text]}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [HEAD, '{\n"id": "a",\n"cmd": "echo é"}'])
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, text, encoding):
    (path := tmp_path / "file").write_text(text, encoding, newline="\r\n")
    assert JobFile.read(path).manifest == JobFile(text).manifest


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"#" * (MAX_FILE_BYTES + 1), "over the limit"),
        (b"\n# \xe9", "line 2: This is not UTF-8"),
        (b'{"a":' + b"[" * 1_000_000, "deeply"),
    ],
    ids=["large", "latin", "deep"],
)
def test_a_file_that_cannot_be_read(tmp_path, data, words):
    (path := tmp_path / "file").write_bytes(data)
    with pytest.raises(InvalidError, match=words):
        JobFile.read(path)


def translated(definition):
    """The services and jobs, and the fields that are not honoured. The TOML must define the same."""
    file = JobFile(json.dumps(definition))
    assert JobFile(file.to_toml()).manifest == file.manifest
    return file.manifest.service | file.manifest.job, {it.partition(": ")[0] for it in file.ignored}


def launched(settings, ports):
    task = pb.TaskInfo(task_id=pb.TaskID(value="t1"))
    settings.to_command().fill(task, ports, {"OFFERD_HOST": "node1"})
    return task, {it.name: it.value for it in task.command.environment.variables}


def test_an_app_on_the_hosts_network():
    app = {
        "id": "api",
        "cmd": "serve $PORT1",
        "portDefinitions": [{"port": 0}, {"port": 10001, "name": "admin"}],
        "healthChecks": [{"protocol": "MESOS_HTTP", "portIndex": 1, "path": "/up"}, {"protocol": "TCP"}],
        "constraints": [
            ["hostname", "UNIQUE"],
            ["@zone", "GROUP_BY"],
            ["rack", "UNLIKE", "a|b"],
            ["os", "LIKE", "l.*"],
        ],
        "env": {"KEY": {"secret": "s0"}},
        "secrets": {"s0": {"source": "/shop/key"}},
        "upgradeStrategy": {"minimumHealthCapacity": 0.5},
        "instances": 4,
        "instnaces": 1,
    }
    found, ignored = translated({"id": "/shop", "groups": [{"id": "v2", "apps": [app]}]})
    service = found["shop-v2-api"]
    assert (service.one_per, service.spread, service.constraints) == ("hostname", "domain.zone", ["rack!=a", "rack!=b"])
    assert (service.stop_first, service.update_batch, service.secrets) == (True, 2, {"KEY": "shop/key"})
    fields = ("portDefinitions", "healthChecks[1]", "constraints[3]", "instnaces")
    assert ignored == {f"/shop/v2/api.{it}" for it in fields}
    task, variables = launched(service, [31000, 31005])
    assert task.health_check.http.port == 31005
    expected = {"PORT": "31000", "PORT1": "31005", "PORT_ADMIN": "31005", "PORT_10001": "31005", "HOST": "node1"}
    assert variables.items() >= (expected | {"MESOS_TASK_ID": "t1", "MARATHON_APP_ID": "/shop/v2/api"}).items()


def test_required_ports_keep_their_order():
    found, _ = translated({"id": "lb", "cmd": "x", "ports": [443, 80], "requirePorts": True})
    assert found["lb"].to_request().ports == (443, 80)
    assert launched(found["lb"], [80, 443])[1].items() >= {"PORT0": "443", "PORTS": "443,80"}.items()


def test_an_app_in_docker_with_a_volume():
    docker = {"image": "db:1", "network": "BRIDGE", "portMappings": [{"containerPort": 5432}], "privileged": True}
    volumes = [{"containerPath": "data", "persistent": {"size": 10}}, {"containerPath": "/db", "hostPath": "data"}]
    found, ignored = translated(
        {"app": {"id": "db", "args": ["-v"], "container": {"docker": docker, "volumes": volumes}}}
    )
    assert (found["db"].persistent_volume, found["db"].role, ignored) == ("data", "marathon", set())
    task, _ = launched(found["db"], [31000])
    assert (task.command.HasField("value"), task.command.arguments) == (False, ["-v"])
    assert (task.container.type, task.container.volumes[0].host_path) == (pb.ContainerInfo.DOCKER, "data")
    docker = task.container.docker
    assert (docker.network, docker.port_mappings[0].host_port, docker.parameters[0].key) == (
        docker.BRIDGE,
        31000,
        "privileged",
    )


@pytest.mark.parametrize(
    ("schedule", "zone", "due"),
    [
        ("R/2030-03-30T09:00:00Z/P1D", "Europe/Berlin", ["2030-03-30 08:00", "2030-03-31 07:00"]),
        ("R/2030-03-30T09:00:00+01:00/PT24H", "", ["2030-03-30 08:00", "2030-03-31 08:00"]),
        ("R/2030-01-06T01:00:00.000+02:00/P1W", "", ["2030-01-05 23:00", "2030-01-12 23:00"]),
        ("R5/2030-11-15T00:00:00Z/P3M", "", ["2030-11-15 00:00", "2031-02-15 00:00"]),
        ("R/2030-01-01T00:00:00Z/P2DT1H30M", "", ["2030-01-01 00:00", "2030-01-03 01:30"]),
    ],
)
def test_chronos_schedules(schedule, zone, due):
    found, _ = translated({"name": "a", "command": "true", "schedule": schedule, "scheduleTimeZone": zone})
    times = found["a"].timetable(0).after(0)
    assert [f"{datetime.fromtimestamp(next(times), UTC):%F %H:%M}" for _ in due] == due


def test_a_list_of_chronos_jobs():
    first = {
        "name": "db dump",
        "command": "dump",
        "schedule": "R/2030-01-01T00:00:00Z/PT1H",
        "mem": "512",
        "owner": "a@b",
    }
    second = {"name": "load", "command": "load", "shell": False, "arguments": ["-v"], "parents": ["db dump"]}
    found, ignored = translated([first, second, {"name": "old", "command": "x", "disabled": True}])
    assert (list(found), ignored) == (["db-dump", "load", "old"], {"db dump.owner"})
    assert [it.paused for it in found.values()] == [False, False, True]
    assert (found["db-dump"].mem, found["db-dump"].retries) == (512, 2)
    assert (found["load"].command, found["load"].after) == (["load", "-v"], ["db-dump"])


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ({"id": "a", "containers": [{}]}, "a pod cannot be read"),
        ({"id": "a", "cmd": "x", "cpus": "many"}, "line 4, /a.cpus: Expected `float`"),
        ([{"id": "a/b", "cmd": "x"}, {"id": "a-b", "cmd": "x"}], "both be called 'a-b'"),
        ({"name": "a", "command": "x", "schedule": "daily"}, "not a repeating interval"),
        ({"kind": "Deployment"}, "neither a Marathon app"),
    ],
)
def test_json_that_is_refused(definition, words):
    with pytest.raises(InvalidError, match=words):
        JobFile(json.dumps(definition, indent=1))


def test_json_with_a_comment_is_not_taken_for_toml():
    with pytest.raises(InvalidError, match="line 1: This is not valid JSON"):
        JobFile('// The shop.\n{"id": "shop"}')


@pytest.mark.parametrize(("zone", "words"), [("CEST", "Name a place"), ("utc", "mean 'UTC'")])
def test_no_other_abbreviation_is_suggested_for_a_time_zone(zone, words):
    with pytest.raises(InvalidError, match=words):
        JobDefinition(command=["true"], timezone=zone)
