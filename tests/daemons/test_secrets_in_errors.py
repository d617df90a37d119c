"""A secret that is given in the wrong way is not printed."""

import json
import os
import socket
import subprocess

import pytest

from harness.cluster import OFFERD
from harness.waiting import TIMEOUT
from offerd.client.connection.config import read_config
from offerd.client.connection.login import master_url
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.credential_files import read_credential, read_credentials, read_key
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.tls import load_tls
from offerd.model.errors import InvalidError

SECRET = "hunter2"
CONTENTS = [
    SECRET,
    f"alice {SECRET}\n",
    f"alice a/{SECRET}\nbob {SECRET} more\n",
    json.dumps({"credentials": [{"principal": "alice", "secret": SECRET}]}),
    json.dumps({"TOKEN": [SECRET]}),
    f'{{"auths": {SECRET}}}',
    f"-----BEGIN PRIVATE KEY-----\n{SECRET * 9}\n" + "A" * 5000,
    f"zk://alice:{SECRET}/mesos",
]
OF_BOTH = ["tls_key_file", "tls_cert_file", "tls_ca_file", "security_dir", "acls", "firewall_rules"]
OF_MASTER = ["credentials", "zk", "rate_limits", *OF_BOTH]
OF_AGENT = [
    *("credential", "http_credentials", "jwt_secret_key", "master", "docker_config"),
    *("executor_environment_variables", "default_container_info", *OF_BOTH),
]
READERS = {
    "credentials": read_credentials,
    "http_credentials": read_credentials,
    "credential": read_credential,
    "jwt_secret_key": read_key,
}


def error_of(kind, name, arguments, environment):
    needed = {"work_dir": "/unused", "master": "master.invalid:1", "tls_cert_file": "/none", "tls_key_file": "/none"}
    arguments = arguments + [f"--{it}={needed[it]}" for it in needed if it != name and it in kind.declared()]
    with pytest.raises(FlagError) as refused:
        flags = load_flags(kind, [*arguments, "--no-tls_verify"], environment)
        if name in READERS:
            READERS[name](getattr(flags, name))
        load_tls(flags)
    return str(refused.value)


@pytest.mark.parametrize(
    ("kind", "name"), [*((MasterFlags, it) for it in OF_MASTER), *((AgentFlags, it) for it in OF_AGENT)]
)
def test_what_a_file_or_variable_holds_is_in_no_error(tmp_path, kind, name):
    for content in CONTENTS:
        (tmp_path / name).write_text(content)
        assert SECRET not in error_of(kind, name, [f"--flags_dir={tmp_path}"], {})
        assert SECRET not in error_of(kind, name, [], {f"MESOS_{name.upper()}": content})
        assert SECRET not in error_of(kind, name, [f"--{name}=file://{tmp_path / name}"], {})


def test_a_login_in_a_url_is_in_no_error(monkeypatch):
    url = f"https://alice:{SECRET}@host.invalid:port"
    refusal = error_of(AgentFlags, "docker_registry", [f"--docker_registry={url}"], {})
    assert ("--docker_config" in refusal, SECRET in refusal) == (True, False)
    monkeypatch.setenv("OFFERD_CONFIG", f'secret = "{SECRET}"')
    for read in (lambda: master_url(url), read_config):
        with pytest.raises(InvalidError) as refused:
            read()
        assert SECRET not in str(refused.value)


def test_a_file_of_credentials_among_the_flags_gets_an_error_with_the_remedy(tmp_path):
    (tmp_path / "credentials").write_text(f"alice {SECRET}\n")
    command = [*OFFERD, "master", "--port=0", f"--work_dir={tmp_path / '.work'}", f"--flags_dir={tmp_path}"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (ended.returncode, SECRET in ended.stderr) == (1, False)
    assert "--credentials takes the path of a file" in ended.stderr


def test_a_key_in_the_variable_for_its_path_is_not_printed():
    environment = os.environ | {"OFFERD_CERT_FILE": SECRET, "OFFERD_KEY_FILE": SECRET}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        command = [*OFFERD, "ps", f"--master=https://127.0.0.1:{silent.getsockname()[1]}"]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=environment)
    assert ("TLS" in ended.stderr, SECRET in ended.stderr) == (True, False)
