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
        image = task.container.mesos.image
        if not (name := image.docker.name.strip()) or "@" in name:
            return
        if digest := self._digests.get(name):
            image.docker.name, image.cached = f"{name}@{digest}", True
            return
        self._starting[task.task_id.value] = name
        if has_siblings:
            image.pin = self._pin = self._pin or secrets.token_hex(16)

    def learn(self, status: pb.TaskStatus, *, has_ended: bool) -> None:
        if self._starting and ((digest := status.container_status.image_digest) or has_ended):
            name = self._starting.pop(status.task_id.value, None)
            if name and digest:
                self._digests.setdefault(name, digest)
