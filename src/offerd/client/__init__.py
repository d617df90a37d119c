"""The library for frameworks, executors and operators. It works with offerd and with Apache Mesos.

async with offerd.Scheduler("127.0.0.1:5050", "hello") as scheduler:
    job = scheduler.submit(offerd.Request(cpus=0.5, count=4), offerd.Command(["echo", "hello"]))
    for task in await job.wait():
        print(task.index, task.state, task.exit_code)

`scheduler/` subscribes a framework and gets offers for the jobs that `jobs/` describes, and `futures/` runs Python
functions on top of it. `executor` is for custom executors. `operator/` reads and changes the cluster, and
`cluster_events` has its events. `sandbox` and `containers` reach a task through its agent. All use `connection/`.

A name is loaded on first use, so that a program pays only for what it uses. Each is listed twice: by its module in
`_NAMES`, and as an import for type checkers and editors.
"""

_NAMES = {
    "client.executor": ["Assignment", "Executor"],
    "client.futures": ["ClusterExecutor", "WorkerLostError"],
    "client.jobs.command": ["Check", "Command", "HealthCheck"],
    "client.jobs.job": ["Job"],
    "client.jobs.placement": ["Agent"],
    "client.jobs.request": ["Constraint", "Prefer", "Request"],
    "client.jobs.task": ["Slot", "Task"],
    "client.operator.lookup": ["find_agent", "find_framework", "find_task"],
    "client.operator.operator": ["Operator"],
    "client.operator.records": ["Machine", "Maintenance", "Page", "Quota", "Reservation", "Volume"],
    "client.sandbox": ["Sandboxes"],
    "client.scheduler.events": ["Downtime", "Failure", "InverseOffer", "Message", "OperationResult"],
    "client.scheduler.offers": ["Offer", "Portion"],
    "client.scheduler.scheduler": ["Scheduler"],
    "client.scheduler.subscription": ["FrameworkError"],
    "model.errors": [
        "AmbiguousError",
        "ConflictError",
        "ForbiddenError",
        "InvalidError",
        "NotFoundError",
        "OfferdError",
        "UnavailableError",
        "UnsupportedError",
    ],
    "model.listings.records": [
        "AgentDetail",
        "AgentRecord",
        "FrameworkDetail",
        "FrameworkRecord",
        "RoleRecord",
        "StatusRecord",
        "TaskDetail",
        "TaskRecord",
    ],
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from offerd.client.executor import Assignment as Assignment
    from offerd.client.executor import Executor as Executor
    from offerd.client.futures import ClusterExecutor as ClusterExecutor
    from offerd.client.futures import WorkerLostError as WorkerLostError
    from offerd.client.jobs.command import Check as Check
    from offerd.client.jobs.command import Command as Command
    from offerd.client.jobs.command import HealthCheck as HealthCheck
    from offerd.client.jobs.job import Job as Job
    from offerd.client.jobs.placement import Agent as Agent
    from offerd.client.jobs.request import Constraint as Constraint
    from offerd.client.jobs.request import Prefer as Prefer
    from offerd.client.jobs.request import Request as Request
    from offerd.client.jobs.task import Slot as Slot
    from offerd.client.jobs.task import Task as Task
    from offerd.client.operator.lookup import find_agent as find_agent
    from offerd.client.operator.lookup import find_framework as find_framework
    from offerd.client.operator.lookup import find_task as find_task
    from offerd.client.operator.operator import Operator as Operator
    from offerd.client.operator.records import Machine as Machine
    from offerd.client.operator.records import Maintenance as Maintenance
    from offerd.client.operator.records import Page as Page
    from offerd.client.operator.records import Quota as Quota
    from offerd.client.operator.records import Reservation as Reservation
    from offerd.client.operator.records import Volume as Volume
    from offerd.client.sandbox import Sandboxes as Sandboxes
    from offerd.client.scheduler.events import Downtime as Downtime
    from offerd.client.scheduler.events import Failure as Failure
    from offerd.client.scheduler.events import InverseOffer as InverseOffer
    from offerd.client.scheduler.events import Message as Message
    from offerd.client.scheduler.events import OperationResult as OperationResult
    from offerd.client.scheduler.offers import Offer as Offer
    from offerd.client.scheduler.offers import Portion as Portion
    from offerd.client.scheduler.scheduler import Scheduler as Scheduler
    from offerd.client.scheduler.subscription import FrameworkError as FrameworkError
    from offerd.model.errors import AmbiguousError as AmbiguousError
    from offerd.model.errors import ConflictError as ConflictError
    from offerd.model.errors import ForbiddenError as ForbiddenError
    from offerd.model.errors import InvalidError as InvalidError
    from offerd.model.errors import NotFoundError as NotFoundError
    from offerd.model.errors import OfferdError as OfferdError
    from offerd.model.errors import UnavailableError as UnavailableError
    from offerd.model.errors import UnsupportedError as UnsupportedError
    from offerd.model.listings.records import AgentDetail as AgentDetail
    from offerd.model.listings.records import AgentRecord as AgentRecord
    from offerd.model.listings.records import FrameworkDetail as FrameworkDetail
    from offerd.model.listings.records import FrameworkRecord as FrameworkRecord
    from offerd.model.listings.records import RoleRecord as RoleRecord
    from offerd.model.listings.records import StatusRecord as StatusRecord
    from offerd.model.listings.records import TaskDetail as TaskDetail
    from offerd.model.listings.records import TaskRecord as TaskRecord
else:
    _MODULES = {name: f"offerd.{module}" for module, names in _NAMES.items() for name in names}
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module 'offerd.client' has no attribute {name!r}", name=name)
        return getattr(import_module(_MODULES[name]), name)

    def __dir__():
        return [*globals(), *__all__]
