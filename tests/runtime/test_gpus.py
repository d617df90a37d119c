"""GPUs, with a stand-in for nvidia-smi, and copies of /dev/zero for their devices."""

import os
import stat
from functools import partial

import pytest

from harness.messages import amount
from offerd.agent.host import HostError
from offerd.model.errors import InvalidError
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


def test_operator_chooses_the_cards(smi):
    found = gpus.detect()
    assert gpus.Gpus(found, 1, [1]).take("key", 1) == ["GPU-1"]
    assert gpus.Gpus([], 2, [2, 3]).take("key", 2) == ["2", "3"]
    for offered, chosen in ((1, [2]), (2, [1, 1]), (2, [0])):
        with pytest.raises(InvalidError, match="--nvidia_gpu_devices"):
            gpus.Gpus(found, offered, chosen)


CDI = """
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- {{name: "0", containerEdits: {{deviceNodes: [{{path: /dev/nvidia0, hostPath: {0}/nvidia0}}], env: [CARD=0]}}}}
- {{name: "1", containerEdits: {{deviceNodes: [{{path: /dev/nvidia1, hostPath: {0}/nvidia1}}], env: [CARD=1]}}}}
containerEdits:
  deviceNodes: [{{path: /dev/nvidia-uvm, hostPath: {0}/nvidia-uvm}}]
  mounts: [{{hostPath: {0}/libcuda.so.1, containerPath: /usr/lib/libcuda.so.1, options: [ro, nosuid, nodev, bind]}}]
  hooks: [{{hookName: createContainer, path: /bin/sh, args: [sh, -c, "echo >>{0}/hooked"]}}]
"""


@needs_root
def test_image_gets_the_driver_by_its_cdi_specification(devices, smi, start, registry):
    (program := smi.with_name("nvidia-modprobe")).write_text(f"#!/bin/sh\nmknod {devices}/nvidia-uvm c 1 5")
    program.chmod(0o755)
    (devices / "libcuda.so.1").write_text("driver\n")
    (devices / "nvidia.yaml").write_text(CDI.format(devices))
    machine = start(cdi_spec_dirs=devices)
    machine.launch(SHOW, gpus=1)
    command = shell("echo $CARD; cat /usr/lib/libcuda*; cd /dev; ls nvidia*", container=mesos(registry.push("app")))
    assert machine.run(command, gpus=1).split() == ["1", "driver", "nvidia-uvm", "nvidia1", "nvidiactl"]
    assert (devices / "hooked").read_text() == "\n"
