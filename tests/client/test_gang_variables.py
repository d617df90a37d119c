import socket

import psutil
import pytest

from offerd import Agent, Command, InvalidError, Request, Slot
from offerd.cli import main
from offerd.client.jobs.gangs import gang_variables
from offerd.net.interfaces import interface_with


def members(hosts, **settings):
    slots = [Slot(index, Agent(host, host, {}, ""), (31000 + index, 32000)) for index, host in enumerate(hosts)]
    return gang_variables(Request(count=len(hosts), gang=True, torch=True, **settings), slots)


def test_local_ranks_count_the_tasks_of_one_agent():
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"
    assert [" ".join(map(it.get, names)) for it in members("aba", cpus=1.5)] == [
        "0 3 0 2 a 32000 2",
        "1 3 0 1 a 32000 2",
        "2 3 1 2 a 32000 2",
    ]


def test_the_local_rank_of_a_task_with_gpus_names_a_gpu_that_it_sees():
    assert [it["LOCAL_RANK"] for it in members("aa", gpus=1)] == ["0", "0"]


def test_gloo_is_told_the_interface_of_its_agent_unless_the_user_names_another(cluster, capfd):
    cluster.add_agent()
    run = ["run", "--master", cluster.master.address, "--gang", "--torch"]
    for options, expected in ([], "lo\n"), (["--env=GLOO_SOCKET_IFNAME=ib0"], "ib0\n"):
        assert not main([*run, *options, "printenv", "GLOO_SOCKET_IFNAME"])
        assert capfd.readouterr().out == expected


def test_each_address_leads_to_its_interface():
    names = {
        it.address: name for name, own in psutil.net_if_addrs().items() for it in own if it.family == socket.AF_INET
    }
    assert {address: interface_with(address) for address in names} == names
    assert interface_with("255.255.255.255") == ""


def test_torch_has_a_port_beside_those_that_were_asked_for():
    assert [Request(gang=True, torch=True, ports=it).quantities["ports"] for it in (0, [], 2)] == [1000, 1000, 3000]


def test_torch_needs_a_gang_on_the_network_of_its_agents():
    with pytest.raises(InvalidError, match="Set `gang` too"):
        Request(torch=True)
    with pytest.raises(InvalidError, match="Leave out `network`"):
        Command(["true"], network="bridge").completed(Request(gang=True, torch=True))
