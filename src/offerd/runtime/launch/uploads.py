"""What a launch asks for by the variables of `model.uploads`, and where the agent keeps that."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from offerd.agent.host import HostError, ProcessSpec
from offerd.model import uploads
from offerd.runtime.container import HostContainer, LaunchNotes
from offerd.runtime.launch.container_info import image_of
from offerd.runtime.provisioner.request import HOST_VARIANT, VENV_IN_IMAGE, EnvironmentRequest, Venv
from offerd.runtime.settings import RuntimeSettings


class UploadRef(NamedTuple):
    """An upload of one user. Two users never share a file, so a digest gives nobody another's upload."""

    principal: str
    digest: str

    def path(self, settings: RuntimeSettings) -> Path:
        return archives_in(settings) / _name_for(*self)


class WantedUploads(NamedTuple):
    folder: UploadRef | None
    requirements: UploadRef | None
    environment: EnvironmentRequest | None


def wants_uploads(spec: ProcessSpec) -> bool:
    return uploads.UPLOAD_VARIABLE in spec.environment or uploads.REQUIREMENTS_VARIABLE in spec.environment


def wanted_uploads(settings: RuntimeSettings, container: HostContainer, spec: ProcessSpec) -> WantedUploads:
    """Raises `HostError`."""
    if container.run.name or not container.run.agent_id:  # It has no principal, and would get another user's upload.
        raise HostError("a container that is launched through the agent's API cannot have an upload")
    variables = spec.environment
    digests = [variables.get(name) for name in (uploads.UPLOAD_VARIABLE, uploads.REQUIREMENTS_VARIABLE)]
    if wrong := [it for it in digests if it is not None and not uploads.is_digest(it)]:
        raise HostError(f"{wrong[0][:100]!r} is not the digest of an upload")
    folder, requirements = (UploadRef(spec.principal, it) if it else None for it in digests)
    if requirements is None:
        return WantedUploads(folder, None, None)
    choices = {name: it for name, it in variables.items() if name.startswith(("UV_", uploads.PYTHON_VARIABLE))}
    user, has_image = (spec.principal, container.sandbox.owner[0]), bool(spec.container and image_of(spec.container))
    environment = EnvironmentRequest(
        archive=str(requirements.path(settings)),
        directory=str(
            environments_in(settings) / _name_for(user, digests[1], has_image, variables.get("PATH"), choices)
        ),
        cache=str(environments_in(settings) / _name_for(user)),
        python=variables.get(uploads.PYTHON_VARIABLE, ""),
        is_for_images=has_image,
    )
    return WantedUploads(folder, requirements, environment)


def prefixes_of(settings: RuntimeSettings, container: HostContainer, notes: LaunchNotes) -> dict[str, str]:
    """What a container's upload and environment put before the values of its variables."""
    prefixes = {}
    if notes.has_upload:
        sandbox = settings.images.sandbox_directory if notes.has_image else container.sandbox.path
        prefixes["PYTHONPATH"] = f"{sandbox}/{uploads.FOLDER}"
    if notes.environment:
        venv = VENV_IN_IMAGE if notes.has_image else Venv(notes.environment, HOST_VARIANT)
        prefixes |= {"PATH": f"{venv.path}/bin", "VIRTUAL_ENV": venv.path}
    return prefixes


def archives_in(settings: RuntimeSettings) -> Path:
    return settings.work_dir / "uploads"


def environments_in(settings: RuntimeSettings) -> Path:
    return settings.work_dir / "environments"


def _name_for(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
