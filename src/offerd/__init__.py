"""A cluster manager that takes the place of Apache Mesos, and its library for frameworks, executors and operators.

The library's names, such as `offerd.Scheduler`, are those of `offerd.client`. Each is loaded on first use.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False  # Importing `typing` would cost every command milliseconds.
if TYPE_CHECKING:
    from offerd.client import *  # noqa: F403
else:

    def __getattr__(name):
        import offerd.client

        if name != "__all__" and name not in offerd.client.__all__:
            raise AttributeError(f"module 'offerd' has no attribute {name!r}", name=name)
        return globals().setdefault(name, getattr(offerd.client, name))

    def __dir__():
        return list({*globals(), *__getattr__("__all__")})
