"""Credentials, as users save them (field case 24)."""

import json
from pathlib import Path

import pytest

from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.credential_files import read_credential, read_credentials
from offerd.model.access.credentials import Credential

SECRETS = {"alice": "sesame", "zoë": "pa#ss"}
ENTRIES = [{"principal": principal, "secret": secret} for principal, secret in SECRETS.items()]
FORMS = {
    "json": json.dumps({"credentials": ENTRIES}, indent=2, ensure_ascii=False),
    "lines": "# For the agents.\nalice sesame\nzoë\tpa#ss",
}
SAVINGS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n") + "\r\n",
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n \n" + text.replace("\n", "  \n\n  ") + "\n\n",
}


@pytest.fixture
def save(tmp_path):
    def write(content):
        (tmp_path / "secrets").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "secrets"

    return write


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("form", FORMS)
def test_every_saving_reads_alike(save, form, saving):
    credentials = read_credentials(save(SAVINGS[saving](FORMS[form])))
    assert {principal: it.secret for principal, it in credentials.items()} == SECRETS
    assert "sesame" not in repr(credentials)


@pytest.mark.parametrize("text", ["alice sesame\n", json.dumps(ENTRIES[0]), json.dumps({"credentials": ENTRIES[:1]})])
def test_one_credential(save, text):
    assert read_credential(save(text)) == Credential("alice", "sesame")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("\n\nalice sesame\nbob open sesame\n", "line 4: expected two words"),
        ("sesame\n", "line 1: expected two words"),
        ("alice sesame\r\nalice sesame2\r\n", "line 2: this principal already has another secret"),
        ('\n{"credentials": [\n{"principal": "alice" "secret": "sesame"}]}', "line 3, column 23: this is not JSON"),
        ('{"credentials": [{"principal": "a", "secret": "sesame"}, {"principal": "b"}]}', "entry 2: expected"),
        ('{"principal": "alice", "secret": 1234}', "entry 1: expected"),
        ('{"credentials": []}', "it holds no credential"),
        ("\n", "it holds no credential"),
        ("[" * 100_000, "the JSON is nested too deeply"),
        ("alice sesame".encode("utf-16"), "the file is not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_fault_is_named_by_flag_file_and_place_without_the_secret(save, content, complaint):
    file = save(content)
    with pytest.raises(FlagError) as caught:
        read_credentials(file)
    assert str(caught.value).startswith(f"Bad --credentials={file}: {complaint}")
    assert "sesame" not in str(caught.value).replace(str(file), "")


def test_an_agent_takes_only_one(save):
    with pytest.raises(FlagError, match=r"Bad --credential=.*holds 2 credentials"):
        read_credential(save(FORMS["lines"]))


def test_json_in_place_of_a_path_is_not_echoed():
    with pytest.raises(
        FlagError, match=r"^[^{]* --credential takes the path of a file, and not what the file holds\.$"
    ):
        read_credential(Path(json.dumps(ENTRIES[0])))
