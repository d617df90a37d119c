"""How long a task in a stored image takes to start, for a small image and a large one, and what pulling them costs.

It needs root, runc, skopeo and a static busybox. A real master and agent run on this machine.
"""

import argparse
import asyncio
import hashlib
import io
import json
import os
import random
import shutil
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import offerd
from offerd.testing import Cluster

FILE_BYTES = 50_000
LAYERS = 10


def add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o755
    archive.addfile(member, io.BytesIO(content))


def layer(files: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            add(archive, name, content)
    return buffer.getvalue()


def save_image(path: Path, megabytes: int) -> None:
    """Write what `docker save` would: busybox, and above it so many megabytes of random files."""
    source, names = random.Random(1), []
    with tarfile.open(path, "w") as archive:
        for index in range(1 + LAYERS * bool(megabytes)):
            count = megabytes * 10**6 // LAYERS // FILE_BYTES
            if index:
                content = layer({f"data/{index}/{it}": source.randbytes(FILE_BYTES) for it in range(count)})
            else:
                content = layer({"bin/true": Path(shutil.which("busybox")).read_bytes()})
            names.append(hashlib.sha256(content).hexdigest())
            add(archive, names[-1], content)
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{name}" for name in names]}
        add(archive, "config.json", json.dumps({"os": "linux", "rootfs": rootfs}).encode())
        add(archive, "manifest.json", json.dumps([{"Config": "config.json", "Layers": names}]).encode())


async def start_time(scheduler: offerd.Scheduler, image: str) -> float:
    """The seconds from submitting a task until the scheduler hears that it runs."""
    began = time.perf_counter()
    job = scheduler.submit(offerd.Request(cpus=1, mem=64), offerd.Command(["/bin/true"], image=image))
    times = [time.perf_counter() - began async for task in job.updates() if task.running]
    if not job.tasks[0].succeeded:
        raise RuntimeError(job.tasks[0].message)
    return times[0]


async def measure(master: str, images: dict[str, str], rounds: int) -> None:
    """The images take turns, so that a busy moment slows all."""
    async with offerd.Scheduler(master, "images") as scheduler:
        first = {title: await start_time(scheduler, image) for title, image in images.items()}
        later = [[1000 * await start_time(scheduler, image) for image in images.values()] for _ in range(rounds)]
    print(f"From submit to TASK_RUNNING: the first task, and the median of {rounds} later ones (range)")
    for title, times in zip(images, zip(*later, strict=True), strict=True):
        spread = f"({min(times):.0f} to {max(times):.0f})"
        print(f"  {title:10}{first[title]:7.2f} s {statistics.median(times):7.0f} ms  {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the large image")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if os.geteuid() or not shutil.which("busybox"):
        parser.error("this needs root and busybox")
    with tempfile.TemporaryDirectory() as directory:
        save_image(Path(directory, "small.tar"), 0)
        save_image(Path(directory, "large.tar"), options.megabytes)
        images = {"no image": "", "busybox": "small", f"{options.megabytes} MB": "large"}
        with Cluster(agent_flags={"docker_registry": directory}) as cluster:
            asyncio.run(measure(cluster.master.address, images, options.rounds))


if __name__ == "__main__":
    main()
