"""The generated classes follow the .proto files, and each view follows its message."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FieldDescriptor

from offerd.wire import proto

FOLDER = Path(proto.__file__).parent
GENERATOR = Path(__file__).parents[2] / "scripts" / "generate_protos.py"
VIEWS = re.findall(r"^( *)// (mesos\.[\w.]+)\n *message (\w+)", (FOLDER / "views.proto").read_text(), re.MULTILINE)


def generated_files(folder):
    return {path.name: path.read_text() for path in folder.glob("*_pb2.py*")}


def full_names():
    """{view's name: message's name}, from the comment above each view."""
    names, scope = {}, []
    for indent, full, name in VIEWS:
        scope[len(indent) // 2 :] = [name]
        names[".".join(["offerd.views", *scope])] = full
    return names


def test_generated_classes_are_current(tmp_path):
    subprocess.run([sys.executable, GENERATOR, tmp_path], check=True)
    fresh = generated_files(tmp_path / "offerd" / "wire" / "proto")
    assert len(fresh) == 2 * len(list(FOLDER.glob("*.proto")))
    assert fresh == generated_files(FOLDER), "run scripts/generate_protos.py"


def test_every_view_names_its_message():
    assert len(VIEWS) == len(re.findall(r"^ *message ", (FOLDER / "views.proto").read_text(), re.MULTILINE))


@pytest.mark.parametrize(("view_name", "full_name"), full_names().items())
def test_view_matches_its_message(view_name, full_name):
    for path in FOLDER.glob("*_pb2.py"):
        import_module(f"{proto.__name__}.{path.stem}")
    view, full = map(descriptor_pool.Default().FindMessageTypeByName, (view_name, full_name))
    for field in view.fields:
        real = full.fields_by_number[field.number]
        assert (field.name, field.is_repeated) == (real.name, real.is_repeated)
        if field.type == FieldDescriptor.TYPE_BYTES:
            assert real.type in (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
        elif field.message_type:
            name = field.message_type.full_name
            assert full_names().get(name, name) == real.message_type.full_name
        else:
            assert (field.type, field.enum_type) == (real.type, real.enum_type)
