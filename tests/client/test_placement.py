import pytest

from offerd.client import Command, Constraint, Prefer, Request, Slot, Task
from offerd.client.connection.login import master_url
from offerd.client.jobs.placement import Agent, MergedOffer, explain_obstacle, place, take
from offerd.model.errors import InvalidError, OfferdError
from offerd.model.resources.text_forms import parse_resources
from offerd.wire.proto import mesos_pb2 as pb


def offer(name, resources, **attributes):
    return MergedOffer(Agent(name, name, {"hostname": name, **attributes}, ""), parse_resources(resources))


def hosts(places):
    return [it.offer.agent.hostname for it in places]


@pytest.mark.parametrize(
    ("prefer", "cpus", "taken"),
    [
        (Prefer.RESERVED, 1, "cpus(web):1"),
        (Prefer.RESERVED, 3, "cpus(web):2;cpus:1"),
        (Prefer.UNRESERVED, 1, "cpus:1"),
        (Prefer.UNRESERVED, 5, "cpus:4;cpus(web):1"),
        (Prefer.RESERVED_ONLY, 2, "cpus(web):2"),
        (Prefer.RESERVED_ONLY, 3, None),
        (Prefer.RESERVED, 6.001, None),
    ],
)
def test_strategies(prefer, cpus, taken):
    free = parse_resources("cpus:4;cpus(web):2")
    assert take(free, Request(cpus=cpus, mem=0).quantities, prefer) == (taken and parse_resources(taken))


def test_float_error_does_not_matter():
    assert len(place(Request(cpus=0.1 + 0.2 - 0.2, mem=0), 9, [offer("a", "cpus:0.3")])) == 3


def test_no_port_is_taken_twice():
    places = place(Request(cpus=0, mem=0, ports=2), 9, [offer("a", "ports:[1-1,5-7,9-9]")])
    assert [it.resources for it in places] == [parse_resources("ports:[1-1,5-5]"), parse_resources("ports:[6-7]")]


RACKS = [
    offer("a", "cpus:2", rack="r1"),
    offer("b", "cpus:2", rack="r2"),
    offer("c", "cpus:1", rack="r2"),
    offer("d", "cpus:9"),
]


@pytest.mark.parametrize(
    ("fields", "earlier", "expected"),
    [
        ({"constraints": [Constraint.parse("rack=r1")]}, {}, "aa"),
        ({"constraints": [Constraint.parse("rack != r2"), Constraint.parse("hostname!=d")]}, {}, "aa"),
        ({"one_per": "hostname"}, {"occupied": {"b"}}, "acd"),
        ({"one_per": "rack"}, {}, "ab"),
        ({"same": "rack"}, {}, "bbc"),
        ({"same": "rack"}, {"same": "r1"}, "aa"),
    ],
)
def test_where_tasks_go(fields, earlier, expected):
    assert "".join(hosts(place(Request(mem=0, **fields), 9, RACKS, **earlier))) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mem": 2048}, ["mem:2G", "mem:1G"]),
        ({"cpus": 5}, ["cpus:5", "cpus:4"]),
        ({"cpus": 4, "mem": 1000}, ["no one agent"]),
        ({"gpus": 1}, ["gpus:1", "gpus:0"]),
        ({"prefer": Prefer.RESERVED_ONLY}, ["cpus:0 reserved for role 'web'"]),
        ({"constraints": [Constraint("rack", "r9")]}, ["rack=r9"]),
        ({"count": 3, "one_per": "hostname"}, ["3 tasks", "room for 2"]),
        ({"count": 6, "gang": True}, ["6 tasks", "room for 5"]),
    ],
)
def test_obstacles_give_both_numbers(fields, words):
    agents = [offer("a", "cpus:1;mem:1024;mem(other):9000"), offer("b", "cpus:4;mem:512")]
    obstacle = explain_obstacle(Request(**fields), "web", agents)
    assert [word for word in words if word not in obstacle] == []


def test_a_job_that_only_has_to_queue_meets_no_obstacle():
    assert explain_obstacle(Request(count=100), "*", [offer("a", "cpus:1;mem:128")]) is None


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("Command exited with status 3", 3),
        ("Command terminated with signal Killed", 137),
        ("Command terminated with signal Segmentation fault (core dumped)", 139),
        ("Agent removed", None),
    ],
)
def test_exit_codes(message, code):
    assert Task("t", Slot(0, RACKS[0].agent, ()), "", "TASK_FAILED", message=message).exit_code == code


@pytest.mark.parametrize(
    ("text", "url"),
    [("m", "http://m:5050"), (" m:1\n", "http://m:1"), ("master@m:1", "http://m:1"), ("https://m/x/", "https://m")],
)
def test_master_addresses(text, url):
    assert str(master_url(text)) == url


@pytest.mark.parametrize("text", ["", "m:port", "m:0", "m:70000", "ftp://m", "zk://m:2181/mesos"])
def test_bad_master_addresses(text):
    with pytest.raises(OfferdError, match="host:port"):
        master_url(text)


@pytest.mark.parametrize("argv", ["echo hello", [], [""]])
def test_bad_commands(argv):
    with pytest.raises(InvalidError):
        Command(argv)


def test_a_command_and_a_request_keep_what_they_were_given():
    argv, environment, uris, extra = ["echo", "1"], {"N": "1"}, ["/one"], pb.TaskInfo(name="one")
    command = Command(argv, environment, uris=uris, labels=environment, extra=extra)
    argv[1] = environment["N"] = uris[0] = extra.name = "2"
    assert command == Command(
        ["echo", "1"], {"N": "1"}, uris=["/one"], labels={"N": "1"}, extra=pb.TaskInfo(name="one")
    )
    assert Request(constraints=map(Constraint.parse, ["rack=r1"])).constraints == (Constraint("rack", "r1"),)


def test_tasks_and_agents_can_be_in_sets():
    tasks = {Task(name, Slot(0, RACKS[0].agent, ()), "") for name in "aab"}
    assert (len(tasks), {task.agent for task in tasks}) == (2, {RACKS[0].agent})


def test_plain_offers_are_spread_away_from_the_tasks_that_run():
    request = Request(mem=0, spread="rack")
    assert hosts(place(request, 4, RACKS[:3])) == ["a", "b", "a", "b"]
    assert hosts(place(request, 3, RACKS[:3], running=[RACKS[0].agent] * 2)) == ["b", "b", "a"]


def test_listed_ports_are_taken_by_number():
    offers = [offer("a", "cpus:2;ports:[1-5]"), offer("b", "cpus:2;ports:[6-9]")]
    [found] = place(request := Request(mem=0, ports=[7, 9]), 9, offers)
    assert found.resources == parse_resources("cpus:1;ports:[7-7,9-9]")
    assert "which no agent has" in explain_obstacle(request, "*", offers[:1])


def test_only_a_preemptible_task_borrows_and_it_never_mixes():
    lent = parse_resources("cpus:2").map_kinds(lambda kind: kind.as_revocable)
    offers = [offer("a", "cpus:1;mem:9")]
    offers[0].free += lent
    assert not place(Request(cpus=2, mem=1), 1, offers)
    [found] = place(Request(cpus=2, mem=1, preemptible=True), 9, offers)
    assert found.resources == lent + parse_resources("mem:1")
