"""The library for frameworks and operators. It works with offerd and with Apache Mesos.

async with Scheduler("127.0.0.1:5050", "hello") as scheduler:
    job = scheduler.submit(Request(cpus=0.5, count=4), Command(["echo", "hello"]))
    for task in await job.wait():
        print(task.index, task.state, task.exit_code)
"""

from offerd.client.job import Job
from offerd.client.operator import Operator, Quota
from offerd.client.request import Constraint, Prefer, Request
from offerd.client.sandbox import Sandboxes
from offerd.client.scheduler import Scheduler
from offerd.client.tasks import Command, Slot, Task

__all__ = [
    "Command",
    "Constraint",
    "Job",
    "Operator",
    "Prefer",
    "Quota",
    "Request",
    "Sandboxes",
    "Scheduler",
    "Slot",
    "Task",
]
