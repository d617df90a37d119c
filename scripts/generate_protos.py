"""Write the classes and type stubs of the .proto files: in place, or below the folder given as the argument.

The modules are written here and not by protoc. Its modules use protobuf's default pool, which `wire/proto/pool.py`
avoids, and refuse to load with any protobuf that is older than protoc.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

SOURCE = Path(__file__).resolve().parent.parent / "src"


def generate(target: Path) -> None:
    with tempfile.NamedTemporaryFile() as descriptors:
        command = [
            *(sys.executable, "-m", "grpc_tools.protoc"),
            f"--plugin=protoc-gen-mypy={Path(sys.executable).with_name('protoc-gen-mypy')}",
            f"--proto_path={SOURCE}",
            f"--descriptor_set_out={descriptors.name}",
            f"--mypy_out=quiet:{target}",
        ]
        subprocess.run([*command, *sorted(SOURCE.rglob("*.proto"))], check=True)
        files = FileDescriptorSet.FromString(Path(descriptors.name).read_bytes()).file
    for file in files:
        (target / f"{file.name.removesuffix('.proto')}_pb2.py").write_text(module_text(file))


def module_text(file: FileDescriptorProto) -> str:
    drop_json_names(file.message_type)
    needed = [f"{Path(name).stem}_pb2" for name in file.dependency if name.startswith("offerd/")]
    return (
        f"# Written by scripts/generate_protos.py from {Path(file.name).name}. Do not edit.\n"
        f"from offerd.wire.proto import {', '.join([*needed, 'pool'])}\n\n"
        f"pool.define(globals(), {file.SerializeToString()!r})\n"
    )


def drop_json_names(messages) -> None:
    """protoc spells out each field's name in camel case, which protobuf can derive."""
    for message in messages:
        drop_json_names(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else SOURCE)
