"""Keeps all tasks of a job on one digest of an image, although its tag may move.

Until a task has reported the digest, tasks carry their job's *pin*, a text for which each agent asks the registry only
once. Later tasks name the digest. `pin_image` is the rule. The library keeps the digests in `ImagePins`, and the jobs
framework stores them with its jobs, since they must outlast it.
"""

import os
from collections.abc import Mapping

from offerd.wire.proto import mesos_pb2 as pb


def pin_image(task: pb.TaskInfo, variables: Mapping[str, str], pin: str, digest: str) -> bool:
    """Make the task name the digest, or else carry its job's pin. Returns whether the digest is still to be learnt."""
    image = task.container.mesos.image
    if not (name := image.docker.name.strip()) or "@" in name:
        return False
    if digest:
        image.docker.name, image.cached = f"{name}@{digest}", True
    elif variables.get("OFFERD_TASK_COUNT") != "1":  # A job's only task may use whatever its agent has stored.
        image.pin = pin
    return not digest


class ImagePins:
    """The digests of one job of the library, whose tasks may differ in their images."""

    def __init__(self) -> None:
        self._pin = ""
        self._digests: dict[str, str] = {}  # By the image's name.
        self._starting: dict[str, str] = {}  # By task ID, the names whose digests those tasks will report.

    def apply(self, task: pb.TaskInfo, variables: Mapping[str, str]) -> None:
        name, self._pin = task.container.mesos.image.docker.name.strip(), self._pin or os.urandom(16).hex()
        if pin_image(task, variables, self._pin, self._digests.get(name, "")):
            self._starting[task.task_id.value] = name

    def learn(self, status: pb.TaskStatus, *, has_ended: bool) -> None:
        if self._starting and ((digest := status.container_status.image_digest) or has_ended):
            name = self._starting.pop(status.task_id.value, None)
            if name and digest:
                self._digests.setdefault(name, digest)
