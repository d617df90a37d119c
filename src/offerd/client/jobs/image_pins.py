"""Keeps all tasks of a job on one digest of an image, although its tag may move."""

import secrets

from offerd.wire.proto import mesos_pb2 as pb


class ImagePins:
    """Each agent asks the registry once for the job, until a task reports the digest. Later tasks name that."""

    def __init__(self) -> None:
        self._pin = ""
        self._digests: dict[str, str] = {}  # By the image's name.
        self._starting: dict[str, str] = {}  # By task ID, the names whose digests those tasks will report.

    def apply(self, task: pb.TaskInfo, *, has_siblings: bool) -> None:
        """A task that is alone in its job may use whatever its agent has stored."""
        name = task.container.mesos.image.docker.name.strip()
        if has_siblings:
            self._pin = self._pin or secrets.token_hex(16)
        if pin_image(task, self._pin if has_siblings else "", self._digests.get(name, "")):
            self._starting[task.task_id.value] = name

    def learn(self, status: pb.TaskStatus, *, has_ended: bool) -> None:
        if self._starting and ((digest := status.container_status.image_digest) or has_ended):
            name = self._starting.pop(status.task_id.value, None)
            if name and digest:
                self._digests.setdefault(name, digest)


def pin_image(task: pb.TaskInfo, pin: str, digest: str) -> bool:
    """Make the task name the digest, or else carry its job's pin. Returns whether the digest is still to be learnt."""
    image = task.container.mesos.image
    if not (name := image.docker.name.strip()) or "@" in name:
        return False
    if digest:
        image.docker.name, image.cached = f"{name}@{digest}", True
    elif pin:
        image.pin = pin
    return not digest
