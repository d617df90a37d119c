"""A template is plain data, and becomes the messages that master and agent read."""

import json
import re
import tomllib
from datetime import timedelta

import pytest
from google.protobuf.json_format import MessageToDict

from offerd import Command, InvalidError, Request, Template
from offerd.cli.options import Parser
from offerd.cli.work.task_options import add_task_options, parse_with_command, template_of
from offerd.wire.proto import mesos_pb2 as pb

FILE = """
command = ["serve"]
image = "web:1"
pull = true
workdir = "/app"
volumes = ["/srv:/data:ro", "cache:/cache"]
publish = ["80", "53/udp"]
shm_size = 1024
secrets = { TOKEN = "api#token" }
mem = 64
count = 3
constraints = ["rack!=r1"]
spread = "hostname"
time_limit = 5400
priority = -2
preemptible = true
"""
OPTIONS = """--image web:1 --pull -w /app -v /srv:/data:ro -v cache:/cache -p 80 -p 53/udp --shm-size 1G
--secret TOKEN=api#token --mem 64M --count 3 --constraint rack!=r1 --spread hostname --time-limit 1h30m --priority -2
--preemptible -- serve"""


def test_a_file_the_command_line_and_json_give_one_template():
    template = Template.from_settings(tomllib.loads(FILE))
    add_task_options(parser := Parser("run"))
    assert template_of(parse_with_command(parser, OPTIONS.split())) == template
    assert json.loads(json.dumps(template.to_settings())) == tomllib.loads(FILE)


def test_what_is_sent():
    template = Template.from_settings(tomllib.loads(FILE) | {"health": {"http": "/", "interval": "1m"}})
    request = template.to_request().message("name", "*", 3)
    assert (request.time_limit.nanoseconds, request.priority, request.preemptible) == (5400 * 10**9, -2, True)
    assert request.spread.pseudoattribute_type == request.spread.HOSTNAME
    assert {it.name: it.scalar.value for it in request.resources} == {"cpus": 1, "mem": 64, "ports": 2}
    template.to_command().fill(task := pb.TaskInfo(), (31000, 31007), {})
    container = MessageToDict(task.container, preserving_proto_field_name=True)
    assert container["volumes"][0] == {"host_path": "/srv", "container_path": "/data", "mode": "RO"}
    assert container["volumes"][1]["source"]["docker_volume"] == {"driver": "local", "name": "cache"}
    assert (container["linux_info"]["shm_size"], container["mesos"]["image"]["cached"]) == (1024, False)
    [network] = task.container.network_infos
    mappings = [(it.host_port, it.container_port, it.protocol) for it in network.port_mappings]
    assert (network.name, mappings) == ("bridge", [(31000, 80, "tcp"), (31007, 53, "udp")])
    assert (task.health_check.http.port, task.health_check.interval_seconds) == (80, 60)
    variables = {it.name: it for it in task.command.environment.variables}
    assert (variables["OFFERD_WORKDIR"].value, variables["TOKEN"].secret.reference.key) == ("/app", "token")


def test_a_plain_command_needs_no_container():
    Command(["true"], network="host").fill(task := pb.TaskInfo(), (), {})
    assert not task.HasField("container")


def test_the_request_gets_the_shorter_limit_and_the_ports_that_are_published():
    command = Command(["true"], time_limit=timedelta(minutes=1), publish=["31080:80"])
    assert command.completed(Request(time_limit="1h")) == Request(time_limit=60, ports=[31080])
    assert command.completed(Request(time_limit=5)).nanoseconds == 5 * 10**9


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cpu": 1}, "Did you mean 'cpus'?"),
        ({"cpus": "1"}, "at `cpus`"),
        ({"command": "echo hello"}, "at `command`"),
        ({"health": {"http": "/", "intervall": 1}}, "Did you mean 'interval'?"),
        ({"health": {"http": "/", "interval": "often"}}, "`interval` cannot be 'often'"),
        ({"health": {"http": 5}}, "is a path"),
        ({"time_limit": 0}, "above zero"),
        ({"time_limit": float("inf")}, "expected a time"),
        ({"time_limit": "-1h"}, "expected a time"),
        ({"priority": 2**31}, "whole number from"),
        ({"spread": "rack", "same": "rack"}, "Leave one out"),
        ({"volumes": ["data"]}, "is not a volume"),
        ({"volumes": ["../up:/data"]}, "absolute path"),
        ({"publish": [70000]}, "not a port"),
        ({"publish": ["31000:80", "81"]}, "or for none"),
        ({"publish": ["31000:80", "31000:81"]}, "same port"),
        ({"publish": ["31000:80"], "ports": 1}, "not both"),
        ({"publish": [80], "network": "none"}, "network 'none'"),
        ({"pull": True}, "no image"),
        ({"shm_size": "0"}, "above zero"),
        ({"secrets": {"A": "#key"}}, "does not name a secret"),
    ],
)
def test_bad_settings_name_their_remedy(settings, words):
    with pytest.raises(InvalidError, match=re.escape(words)):
        Template.from_settings({"command": ["true"]} | settings)
