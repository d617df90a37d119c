"""The library for frameworks, executors and operators. It works with offerd and with Apache Mesos.

async with offerd.Scheduler("127.0.0.1:5050", "hello") as scheduler:
    job = scheduler.submit(offerd.Request(cpus=0.5, count=4), offerd.Command(["echo", "hello"]))
    for task in await job.wait():
        print(task.index, task.state, task.exit_code)

`scheduler/` subscribes a framework and gets offers for the jobs that `jobs/` describes, and `futures/` runs Python
functions on top of it. `executor` is for custom executors. `operator/` reads and changes the cluster; `records` has
its results, and `cluster_events` its events. `sandbox`, `containers` and `copying` reach a task through its agent.
`workloads/` hands jobs, services and schedules to the jobs framework, and `uploads/` sends their files. All use
`connection/`.

`__init__.pyi` lists the names. Each is loaded on first use, so that a program pays only for what it uses.
"""

_modules: dict[str, str] = {}  # By the name that each provides.


def __getattr__(name: str) -> object:
    from importlib import import_module

    if not _modules:
        stub = __loader__.get_data(f"{__path__[0]}/__init__.pyi").decode()
        _modules.update({line.split()[-1]: line.split()[1] for line in stub.splitlines() if line.startswith("from ")})
    if name == "__all__":
        return sorted(_modules)
    if name not in _modules:
        raise AttributeError(f"module 'offerd.client' has no attribute {name!r}", name=name)
    return getattr(import_module(_modules[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__getattr__("__all__")]
