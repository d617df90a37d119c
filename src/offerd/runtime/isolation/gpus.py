"""NVIDIA GPUs: finding them, and giving each to one container at a time."""

import os
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import structlog

from offerd.agent.host import HostError
from offerd.model.errors import InvalidError
from offerd.runtime.supervisor.protocol import Mount

log = structlog.get_logger()

DETECTION_SECONDS = 60
_SHARED_DEVICES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


class Gpu(NamedTuple):
    name: str  # As CUDA takes it: a UUID or, for one that is only declared, an index.
    device: str = ""


def detect(devices: Path = Path("/dev")) -> list[Gpu]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    from xml.etree import ElementTree

    try:
        answer = subprocess.run([program, "-q", "-x"], capture_output=True, check=True, timeout=DETECTION_SECONDS)
        cards = ElementTree.fromstring(answer.stdout).findall("gpu")
    except (OSError, subprocess.SubprocessError, ElementTree.ParseError) as error:
        log.warning("cannot detect GPUs; declare them in --resources", reason=str(error))
        return []
    if cards and not (devices / "nvidia-uvm").exists():
        _load_unified_memory()
    return [Gpu(card.findtext("uuid", ""), f"{devices}/nvidia{card.findtext('minor_number')}") for card in cards]


def _load_unified_memory() -> None:
    """CUDA makes /dev/nvidia-uvm on first use, which it cannot do from inside a container."""
    try:
        subprocess.run(["nvidia-modprobe", "-u", "-c", "0"], capture_output=True, check=True, timeout=DETECTION_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("cannot make /dev/nvidia-uvm, which CUDA needs in an image", reason=str(error))


class Gpus:
    def __init__(self, detected: Sequence[Gpu], offered: int, chosen: Sequence[int] = ()) -> None:
        """`chosen` are the indexes of --nvidia_gpu_devices. Raises `InvalidError`."""
        if chosen and not len(chosen) == len(set(chosen)) == offered:
            raise InvalidError(f"--nvidia_gpu_devices must name each of the {offered} gpus in --resources once.")
        if detected and chosen and max(chosen) >= len(detected):
            raise InvalidError(f"--nvidia_gpu_devices names GPU {max(chosen)}, but nvidia-smi lists {len(detected)}.")
        # If more are declared than were found, what was found does not say which they are.
        self._pool = [detected[it] if offered <= len(detected) else Gpu(str(it)) for it in chosen or range(offered)]
        self._guarded = detected if chosen else self._pool  # A task may open only its own of these.
        self._indexes = {gpu.name: str(index) for index, gpu in enumerate(detected)}
        self._owners: dict[str, str] = {}  # Container keys, by the name of the GPU.
        self.detected = len(detected)

    def take(self, key: str, count: int) -> list[str]:
        free = [gpu.name for gpu in self._pool if gpu.name not in self._owners][:count]
        if len(free) < count:
            raise HostError(f"{count} GPUs are wanted, and only {len(free)} are free")
        self.restore(key, free)
        return free

    def restore(self, key: str, names: Collection[str]) -> None:
        self._owners = dict.fromkeys(names, key) | self._owners  # What is nested in an executor sees its GPUs too.

    def resize(self, key: str, count: int, visible: Sequence[str]) -> None:
        """A running executor can only be given GPUs that it was started with."""
        usable = [name for name in visible if self._owners.get(name, key) == key]
        if len(usable) < count and self.detected:
            raise HostError("a running executor cannot be given more GPUs; launch the task with a new executor")
        self.release(key)
        self.restore(key, usable[:count])

    def release(self, key: str) -> None:
        self._owners = {name: owner for name, owner in self._owners.items() if owner != key}

    def environment(self, names: Sequence[str]) -> dict[str, str]:
        if not self._pool:
            return {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), "NVIDIA_VISIBLE_DEVICES": ",".join(names) or "void"}

    def blocking_mounts(self, names: Collection[str]) -> list[Mount]:
        """Mounts that make the devices of all other GPUs refuse to open."""
        others = [gpu.device for gpu in self._guarded if gpu.name not in names] if os.geteuid() == 0 else []
        return [([device], device, os.ST_NODEV) for device in others if device and Path(device).exists()]

    def cdi_names(self, names: Collection[str]) -> list[list[str]]:
        """NVIDIA's specifications for the Container Device Interface name a GPU by its UUID, its index or both."""
        return [[name, self._indexes.get(name, name)] for name in names]

    def devices(self, names: Collection[str]) -> list[str]:
        own = [Path(gpu.device) for gpu in self._pool if gpu.name in names and gpu.device]
        shared = [own[0].with_name(name) for name in _SHARED_DEVICES] if own else []
        return [str(device) for device in own + shared if device.exists()]
