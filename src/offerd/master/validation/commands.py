"""Validates what tasks and executors have in common: commands, containers and checks."""

from offerd.model.errors import InvalidError
from offerd.wire.proto import mesos_pb2 as pb

Variable = pb.Environment.Variable

_VALUE = Variable.VALUE


def check_environment(environment: pb.Environment) -> None:
    for variable in environment.variables[:]:
        if variable.type == _VALUE and variable.HasField("value") and not variable.HasField("secret"):
            continue
        if variable.type == Variable.UNKNOWN:
            raise InvalidError("Environment variable of type 'UNKNOWN' is not allowed")
        wanted, unwanted = ("secret", "value") if variable.type == Variable.SECRET else ("value", "secret")
        present = {field.name for field, _ in variable.ListFields()}
        named = f"Environment variable '{variable.name}' of type '{wanted.upper()}'"
        if wanted not in present:
            raise InvalidError(f"{named} must have a {wanted} set")
        if unwanted in present:
            raise InvalidError(f"{named} must not have a {unwanted} set")
        _check_secret(variable.secret)
        if b"\0" in variable.secret.value.data:
            raise InvalidError(f"{named} specifies a secret containing null bytes")


def check_container(container: pb.ContainerInfo) -> None:
    for volume in container.volumes:
        _check_volume(volume)
    if container.type == pb.ContainerInfo.DOCKER:
        if not container.HasField("docker"):
            raise InvalidError("DockerInfo 'docker' is not set for DOCKER typed ContainerInfo")
        if any(parameter.key == "name" for parameter in container.docker.parameters):
            raise InvalidError("Parameter in DockerInfo must not be 'name'")


def check_probe(probe: pb.HealthCheck | pb.CheckInfo) -> None:
    """Validate a health check or a check."""
    kind = probe.Type.Name(probe.type)  # type: ignore[arg-type]
    present = {field.name: value for field, value in probe.ListFields()}
    if kind == "UNKNOWN":
        raise InvalidError(f"{probe.DESCRIPTOR.name} must specify 'type' as COMMAND, HTTP or TCP")
    if kind.lower() not in present:
        raise InvalidError(f"Expecting '{kind.lower()}' to be set for a {kind} check")
    if kind == "COMMAND":
        command = probe.command if isinstance(probe, pb.HealthCheck) else probe.command.command
        if not command.HasField("value"):
            raise InvalidError("A COMMAND check must contain a shell command or an executable's path")
        check_environment(command.environment)
    elif kind == "HTTP":
        if isinstance(probe, pb.HealthCheck) and probe.http.scheme not in ("", "http", "https"):
            raise InvalidError(f"Unsupported HTTP health check scheme: '{probe.http.scheme}'")
        if probe.http.HasField("path") and not probe.http.path.startswith("/"):
            raise InvalidError(f"The path '{probe.http.path}' of an HTTP check must start with '/'")
    for name, value in present.items():
        if name.endswith("_seconds") and not value >= 0:
            raise InvalidError(f"Expecting '{name}' to be non-negative")


def declared_cgroup_sharing(container: pb.ContainerInfo) -> bool | None:
    linux = container.linux_info
    return linux.share_cgroups if linux.HasField("share_cgroups") else None


def _check_secret(secret: pb.Secret) -> None:
    if secret.type != pb.Secret.UNKNOWN:
        wanted = pb.Secret.Type.Name(secret.type).lower()
        if {field.name for field, _ in secret.ListFields()} != {"type", wanted}:
            raise InvalidError(f"A secret of type {wanted.upper()} must have the '{wanted}' field set, and no other")


def _check_volume(volume: pb.Volume) -> None:
    if volume.HasField("host_path") + volume.HasField("image") + volume.HasField("source") != 1:
        raise InvalidError("Invalid volume: Only one of them should be set: 'host_path', 'image' and 'source'")
    if volume.HasField("source"):
        wanted = pb.Volume.Source.Type.Name(volume.source.type).lower()
        if wanted == "unknown":
            raise InvalidError("Invalid volume: 'source.type' is unknown")
        if wanted not in {field.name for field, _ in volume.source.ListFields()}:
            raise InvalidError(f"Invalid volume: 'source.{wanted}' is not set for {wanted.upper()} volume")
