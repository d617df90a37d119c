"""Apache's scheduler driver, steered by lines of JSON. For Python 2.7.

Usage: native_driver.py LIBRARY MASTER FRAMEWORK_INFO [CREDENTIAL]

A line in is a method of the driver and its arguments, where {"TaskID": {...}} stands for a message of that type.
A line out is a callback and its arguments.
"""

import imp
import json
import sys

from google.protobuf import json_format, message
from mesos.interface import mesos_pb2


def from_json(value):
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        return json_format.ParseDict(fields, getattr(mesos_pb2, name)())
    return [from_json(item) for item in value] if isinstance(value, list) else value.encode()


def to_json(value):
    if isinstance(value, message.Message):
        return json_format.MessageToDict(value, preserving_proto_field_name=True)
    return [to_json(item) for item in value] if isinstance(value, (list, tuple)) else value


def reporter(name):
    def report(self, driver, *arguments):
        sys.stdout.write(json.dumps([name, to_json(arguments)]) + "\n")
        sys.stdout.flush()

    return report


CALLBACKS = ["registered", "reregistered", "disconnected", "resourceOffers", "offerRescinded", "statusUpdate"]
CALLBACKS += ["frameworkMessage", "slaveLost", "executorLost", "error"]
scheduler = type("Scheduler", (), {name: reporter(name) for name in CALLBACKS})()
native = imp.load_dynamic("_scheduler", sys.argv[1])
info = from_json({"FrameworkInfo": json.loads(sys.argv[3])})
credential = [from_json({"Credential": json.loads(text)}) for text in sys.argv[4:]]
driver = native.MesosSchedulerDriverImpl(scheduler, info, sys.argv[2], 1, *credential)
driver.start()
for line in iter(sys.stdin.readline, ""):
    method, arguments = json.loads(line)
    getattr(driver, method)(*from_json(arguments))
