"""GPUs, with a stand-in for nvidia-smi, and copies of /dev/zero for their devices."""

import os
import stat
from functools import partial

import pytest

from harness.messages import amount
from offerd.agent.host import HostError
from offerd.runtime.isolation import gpus

from .machine import needs_root, shell
from .test_images import mesos

CARD = "<gpu id='0{0}'><product_name>T</product_name><uuid>GPU-{0}</uuid><minor_number>{0}</minor_number></gpu>"
SHOW = 'echo "[$CUDA_VISIBLE_DEVICES]"; sleep 100'


@pytest.fixture
def smi(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\necho "<nvidia_smi_log>{CARD.format(0)}{CARD.format(1)}</nvidia_smi_log>"'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return program


@pytest.fixture
def devices(smi, public, monkeypatch):
    if os.statvfs(public).f_flag & os.ST_NODEV:
        pytest.skip("needs a temporary directory that may hold devices")
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        os.mknod(public / name, stat.S_IFCHR | 0o666, os.makedev(1, 5))
    monkeypatch.setattr(gpus, "detect", partial(gpus.detect, public))
    return public


def test_detected_gpus_are_offered_unless_others_are_declared(smi, cluster):
    detected, declared = cluster.add_agent(), cluster.add_agent("cpus:1;gpus:3")
    agents = cluster.master.agents()
    assert [amount(agents[agent.id]["total_resources"], "gpus") for agent in (detected, declared)] == [2, 3]


def test_broken_driver_means_no_gpus(smi):
    smi.write_text("#!/bin/sh\necho 'NVIDIA-SMI has failed'; exit 9")
    assert gpus.detect() == []


def test_each_gpu_has_one_task_also_across_a_restart(smi, start):
    machine = start()
    first, none = machine.launch(SHOW, gpus=1), machine.launch(shell(SHOW, {"CUDA_VISIBLE_DEVICES": "0"}))
    machine.disconnect()
    machine.connect()
    second = machine.launch(SHOW, gpus=1)
    assert [machine.line(key) for key in (first, none, second)] == ["[GPU-0]", "[]", "[GPU-1]"]
    assert "only 0 are free" in machine.refusal("true", gpus=1)
    machine.kill(first)
    assert machine.line(machine.launch(SHOW, gpus=1, parent=machine.open(gpus=1))) == "[GPU-0]"


def test_executor_gives_back_gpus_and_cannot_get_new_ones(smi, start):
    machine = start()
    executor = machine.launch(SHOW, gpus=1)
    machine.allot(executor, gpus=0)
    machine.allot(executor, gpus=1)
    machine.allot(executor, gpus=0)
    assert machine.line(machine.launch(SHOW, gpus=2)) == "[GPU-0,GPU-1]"
    with pytest.raises(HostError, match="new executor"):
        machine.allot(executor, gpus=1)


def test_declared_gpus_are_handed_out_by_index(smi, start):
    smi.write_text("#!/bin/sh\necho '<nvidia_smi_log/>'")
    machine = start(resources="gpus:1;gpus(web):2")
    assert [machine.line(machine.launch(SHOW, gpus=count)) for count in (2, 1)] == ["[0,1]", "[2]"]


@needs_root
def test_devices_of_other_gpus_do_not_open(devices, start):
    script = f"for n in 0 1; do head -c1 {devices}/nvidia$n >/dev/null && echo $n; done; true"
    machine = start()
    assert (machine.run(script, gpus=1), machine.run(script)) == ("0\n", "")


@needs_root
def test_image_gets_the_devices_of_its_gpus(devices, start, registry):
    command = shell("cd /dev; ls nvidia*; head -c3 nvidia0 | wc -c", container=mesos(registry.push("app")))
    assert start().run(command, gpus=1).split() == ["nvidia0", "nvidiactl", "3"]
