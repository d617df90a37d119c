"""The generated classes follow the .proto files, and each view follows its message."""

import copy
import pickle
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from google.protobuf.descriptor import FieldDescriptor

from offerd.wire import proto
from offerd.wire.framing import is_repeated
from offerd.wire.proto.mesos_pb2 import Offer
from offerd.wire.proto.pool import POOL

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
    view, full = map(POOL.FindMessageTypeByName, (view_name, full_name))
    for field in view.fields:
        real = full.fields_by_number[field.number]
        assert (field.name, is_repeated(field)) == (real.name, is_repeated(real))
        if field.type == FieldDescriptor.TYPE_BYTES:
            assert real.type in (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
        elif field.message_type:
            name = field.message_type.full_name
            assert full_names().get(name, name) == real.message_type.full_name
        else:
            assert (field.type, field.enum_type) == (real.type, real.enum_type)


@pytest.mark.parametrize("order", ["mesos_pb2, offerd.wire.proto.agent_pb2", "offerd.wire.proto.agent_pb2, mesos_pb2"])
def test_a_program_may_also_import_bindings_with_the_same_names(tmp_path, order):
    schema = 'syntax = "proto2"; package mesos.v1; message TaskID { required string value = 1; }'
    (tmp_path / "mesos.proto").write_text(schema)
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "mesos.proto"]
    subprocess.run(protoc, cwd=tmp_path, check=True)
    program = f"""if True:
        import {order}
        theirs = mesos_pb2.TaskID(value="a").SerializeToString()
        assert offerd.wire.proto.mesos_pb2.TaskID.FromString(theirs).value == "a"
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_nested_message_can_be_pickled_and_copied():
    operation = Offer.Operation(type=Offer.Operation.LAUNCH)
    assert pickle.loads(pickle.dumps(operation)) == copy.copy(operation) == copy.deepcopy(operation) == operation
