"""Where the client's credentials go."""

import asyncio
from base64 import b64decode

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from offerd.client.connection.agents import AgentHttp
from offerd.client.connection.http import Http
from offerd.client.connection.login import Login
from offerd.model.errors import ForbiddenError, InvalidError

SECRETS = 'principal = "me"\nsecret = "first"\nagent_secret = "second"\n'


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFERD_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.delenv("OFFERD_MASTER", raising=False)
    return tmp_path / "config.toml"


def shown(login, url, is_agent=False):
    return b64decode(login.headers(URL(url), is_agent).get("Authorization", "").removeprefix("Basic "))


def test_a_file_holds_only_for_its_own_masters(config):
    config.write_bytes(f'\ufeffmasters = ["https://one:5050"]\n{SECRETS}'.replace("\n", "\r\n").encode())
    login = Login.find("one")
    assert (shown(login, "https://one:5050"), shown(login, "https://a:5051", True)) == (b"me:first", b"me:second")
    assert login.scheme == "https" and not shown(login, "http://a:5051", True)
    assert Login.find("one:5051") == Login.find("two") == Login()
    assert "first" not in repr(login)


def test_variables_hold_only_for_the_master_that_they_name(config, monkeypatch):
    config.write_text('masters = ["elsewhere"]')
    for name, text in {"MASTER": "one:5050", "PRINCIPAL": "me", "SECRET": "third"}.items():
        monkeypatch.setenv(f"OFFERD_{name}", text)
    assert shown(Login.find("one"), "http://one:5050") == b"me:third"
    assert Login.find("two") == Login()


@pytest.mark.parametrize(
    ("text", "cause"),
    [(SECRETS, "which cluster"), ('masters = ["a"]\nsecret = first', "line 2"), ("version = 2", "upgrade")],
)
def test_a_bad_file_is_explained_without_its_secrets(config, text, cause):
    config.write_text(text)
    with pytest.raises(InvalidError, match=cause) as caught:
        Login.find("a")
    assert "first" not in str(caught.value)


@pytest.mark.parametrize("is_listed", [True, False])
def test_credentials_follow_a_redirect_only_to_a_listed_master(config, is_listed):
    async def tell(request):
        return web.Response(text=str("Authorization" in request.headers))

    async def run():
        async def redirect(request):
            return web.Response(status=307, headers={"Location": f"//127.0.0.1:{leader.port}/"})

        async with RawTestServer(tell) as leader, RawTestServer(redirect) as standby:
            masters = [str(it.make_url("")) for it in (standby, leader)[: 1 + is_listed]]
            config.write_text(f"masters = {masters}\n{SECRETS}")
            async with Http("master", Login.find(masters[0])) as http:
                assert await http.fetch(standby.make_url("/")) == await http.fetch(leader.make_url("/"))
                answer = await http.fetch(standby.make_url("/"))
            async with Http("agent", Login.find(masters[0])) as http:
                with pytest.raises(InvalidError, match="307"):
                    await http.fetch(standby.make_url("/"))
            return answer

    assert asyncio.run(run()) == str(is_listed).encode()


@pytest.mark.parametrize(
    ("answer", "schemes"),
    [
        ({"token": "t"}, ["Bearer"]),
        ({}, [""]),
        ({"token": "t", "may_send_secret": True}, ["Bearer", "Basic"]),
        (None, ["Basic"]),  # The master is Mesos's.
    ],
)
def test_an_agent_that_refuses_everything_gets_the_secret_only_if_the_master_allows(config, answer, schemes):
    seen = []

    async def vouch(request):
        return web.Response(status=404) if answer is None else web.json_response(answer)

    async def refuse(request):
        seen.append(request.headers.get("Authorization", "").partition(" ")[0])
        return web.Response(status=401)

    async def run():
        async with RawTestServer(vouch) as master, RawTestServer(refuse) as agent:
            config.write_text(f'masters = ["{master.make_url("")}"]\nprincipal = "me"\nsecret = "first"')
            async with AgentHttp(Login.find(str(master.make_url("")))) as http:
                await http.fetch(agent.make_url("/"))

    with pytest.raises(ForbiddenError, match="401"):
        asyncio.run(run())
    assert seen == schemes
