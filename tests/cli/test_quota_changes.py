"""A change to quota, weights or maintenance touches only what it names, and a misspelt name is not taken in silence."""

import asyncio
import contextlib
import json

import pytest

import offerd
from harness.cluster import Cluster
from offerd.cli import main
from offerd.cli.exits import Exit


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("shared"))) as cluster:
        cluster.agent = cluster.add_agent("cpus:8;mem:16384;licences:2")
        yield cluster


@pytest.fixture
def command(shared, capfd):
    def run(*words, code=0):
        status = main([*words, "--master", shared.master.address])
        out, err = capfd.readouterr()
        assert status == code, err
        return out, err

    return run


def quota_of(command, role):
    return json.loads(command("quota", role, "--json")[0])[role]


def test_other_names_keep_their_amounts(command):
    command("quota", "ml", "--limit", "cpus:6", "--guarantee", "cpus:1")
    assert "Limit of ml: cpus:6 -> cpus:6;mem:8G\n" in command("quota", "ml", "--limit", "mem:8G")[0]
    command("quota", "ml", "--guarantee", "mem:1G", "--limit", "licences:1", "--limit", "gpus:0")
    assert quota_of(command, "ml") == {
        "guarantees": {"cpus": 1, "mem": 1024},
        "limits": {"cpus": 6, "mem": 8192, "licences": 1, "gpus": 0},
    }
    command("quota", "ml", "--limit", "cpus:none;gpus:none", "--guarantee", "")
    assert quota_of(command, "ml") == {"guarantees": {}, "limits": {"mem": 8192, "licences": 1}}


@pytest.mark.parametrize(
    ("written", "meant"), [("cpu:4", "cpus"), ("CPUS:4", "cpus"), ("licenses:1", "licences"), ("cpu:none", "cpus")]
)
def test_a_name_that_no_agent_has_is_refused(command, written, meant):
    command("quota", "typist", "--limit", "cpus:6")
    for flag in ("--limit", "--guarantee"):
        assert f"Did you mean {meant!r}?" in command("quota", "typist", flag, written, code=Exit.REFUSED)[1]
    assert quota_of(command, "typist") == {"guarantees": {}, "limits": {"cpus": 6}}


def test_a_forced_name_can_be_changed_and_removed_without_force(command):
    command("quota", "later", "--limit", "fpgas:4", "--force")
    command("quota", "later", "--limit", "fpgas:2;cpus:1")
    command("quota", "later", "--limit", "fpgas:none")
    assert quota_of(command, "later")["limits"] == {"cpus": 1}


def test_a_new_role_like_an_old_one_is_pointed_out(command):
    assert command("weights", "search=3", "search/x=2")[1] == ""
    out, err = command("weights", "serach=2", "search=4")
    assert "Weight of search: 3 -> 4\n" in out
    assert err == "Role 'serach' is new. There is also a role 'search'.\n"


def test_the_library_refuses_a_misspelt_quota(shared):
    async def work():
        async with offerd.Operator(shared.master.address) as operator:
            await operator.update_quota("lib", limits={"cpus": 2})
            with pytest.raises(offerd.InvalidError, match="'cpus'"):
                await operator.set_quotas({"lib": offerd.Quota(limits={"cpu": 1})})
            await operator.update_quota("lib", limits={"mem": 64})
            assert (await operator.quotas())["lib"].limits == {"cpus": 2, "mem": 64}

    asyncio.run(work())


def test_maintenance_is_added_and_cancelled_by_machine(shared):
    async def work():
        own, other = offerd.Machine(**shared.agent.machine), offerd.Machine("spare")
        async with offerd.Operator(shared.master.address) as operator:
            await operator.add_maintenance([offerd.Maintenance(other, 2e9, 60)], force=True)
            with pytest.raises(offerd.NotFoundError, match=f"Did you mean .*{own.ip}"):
                await operator.add_maintenance([offerd.Maintenance(offerd.Machine(own.hostname), 2e9, 30)])
            await operator.add_maintenance([offerd.Maintenance(own, 2e9, 30)])
            assert {it.machine: it.seconds for it in await operator.maintenance()} == {other: 60, own: 30}
            await operator.cancel_maintenance([own])
            with pytest.raises(offerd.NotFoundError, match="not in the schedule"):
                await operator.cancel_maintenance([other, own])
            assert [it.machine for it in await operator.maintenance()] == [other]

    asyncio.run(work())


def test_a_guarantee_beyond_capacity_names_the_option_that_allows_it(command):
    assert "--force" in command("quota", "greedy", "--guarantee", "cpus:99", code=Exit.REFUSED)[1]
