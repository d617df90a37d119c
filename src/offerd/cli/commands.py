"""The table of commands. To add one, write its function and give it a row here."""

import importlib
import os
from collections.abc import Callable, Sequence

# Under each heading of `offerd --help`: a command's `module:function`, and its summary. The default function is `main`.
GROUPS = {
    "Run work": {
        "run": ("work.run.command", "Run a command as one or more tasks, and show their output."),
        "submit": ("work.jobs.batch:submit", "Queue a job, which runs whether or not you stay."),
        "jobs": ("work.jobs.batch:jobs", "List jobs, or show one with its attempts."),
        "wait": ("work.jobs.batch:wait", "Wait for jobs to end, and exit as they did."),
        "cancel": ("work.jobs.batch:cancel", "Cancel jobs, and kill their tasks."),
        "resubmit": ("work.jobs.batch:resubmit", "Run a job again, or only its tasks that failed."),
        "ps": ("work.ps", "List tasks, or show one with its history."),
        "logs": ("work.logs", "Show the stdout and stderr of a job, a service or a task."),
        "cp": ("work.cp", "Copy files and folders out of a task, or out of all tasks of a job."),
        "exec": ("work.exec", "Run a command inside a running task."),
        "kill": ("work.kill", "Kill tasks."),
        "why": ("work.why", "Say why a job, a service, a framework or a role waits."),
        "frameworks": ("work.frameworks", "List frameworks, or show one."),
        "teardown": ("work.frameworks:teardown", "End a framework, with all its tasks."),
    },
    "Keep services and schedules": {
        "apply": ("work.jobs.apply:apply", "Create or update the services and jobs that a file defines."),
        "services": ("work.jobs.services:services", "List services, or show one with its instances."),
        "endpoints": ("work.jobs.services:endpoints", "Print host:port of each healthy instance of a service."),
        "scale": ("work.jobs.services:scale", "Change how many instances a service has."),
        "rollback": ("work.jobs.services:rollback", "Take a service back to its previous version."),
        "schedules": ("work.jobs.schedules:schedules", "List the jobs that files define, or show one with its runs."),
        "trigger": ("work.jobs.schedules:trigger", "Run such a job now."),
        "pause": ("work.jobs.schedules:pause", "Start no more runs of such jobs."),
        "resume": ("work.jobs.schedules:resume", "Let paused jobs run again."),
        "remove": ("work.jobs.apply:remove", "Stop and remove services, or remove schedules."),
    },
    "Share the cluster": {
        "roles": ("sharing.roles", "Draw the tree of roles, with weight, quota, use and share."),
        "usage": ("sharing.usage", "Show the resource-hours that roles, users and frameworks have used."),
        "quota": ("sharing.role_settings:quota", "List, set or remove the guarantees and limits of roles."),
        "weights": ("sharing.role_settings:weights", "List or set the weights of roles."),
        "reserve": ("sharing.reservations:reserve", "List reservations, or reserve part of an agent for a role."),
        "unreserve": ("sharing.reservations:unreserve", "Give back a role's reservation on an agent."),
        "volumes": ("sharing.volumes", "List, create or destroy persistent volumes."),
        "simulate": ("sharing.simulate", "Try a load and a change of quota or weights on virtual time."),
    },
    "Look after users": {
        "user": ("setup.users", "Add, change, list or revoke users."),
        "whoami": ("setup.users:whoami", "Show whom the master takes you for, with your roles and accounts."),
    },
    "Look after agents": {
        "agents": ("agents.listing", "List agents, or show one."),
        "drain": ("agents.drain", "Kill the tasks on agents, and start no more there."),
        "deactivate": ("agents.lifecycle:deactivate", "Start no more tasks on agents."),
        "reactivate": ("agents.lifecycle:reactivate", "Put drained or deactivated agents back in service."),
        "mark-gone": ("agents.lifecycle:mark_gone", "Remove agents from the cluster for good."),
    },
    "Set up": {
        "local": ("setup.local", "Run a master, agents and the dashboard on this machine."),
        "master": ("setup.daemons:master", "Run the master daemon, with the flags of mesos-master."),
        "agent": ("setup.daemons:agent", "Run the agent daemon, with the flags of mesos-agent."),
        "init-security": ("setup.init_security", "Make the CA, certificates and credentials for a cluster."),
        "invite": ("setup.joining:invite", "Print a one-time token with which a new machine can join."),
        "join": ("setup.joining:join", "Turn such a token into this machine's certificate and identity."),
        "import": ("setup.registry:import_registry", "Copy a running Mesos master's registry, to take its place."),
        "registry": ("setup.registry", "Copy a registry between a work directory, ZooKeeper and a file."),
        "jvm-classpath": ("setup.jvm", "Print the classes with which Spark or Flink needs no libmesos."),
        "completion": ("setup.shell", "Print the script for completion in bash, zsh or fish."),
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, (_, summary) in group.items()}


def command_main(command: str) -> Callable[[Sequence[str]], int | None]:
    """Import the function that runs the command from its arguments. That returns the exit code, or None for 0."""
    entry = next(group[command][0] for group in GROUPS.values() if command in group)
    module, _, function = entry.partition(":")
    return getattr(importlib.import_module(f"offerd.cli.{module}"), function or "main")  # type: ignore[no-any-return]


def is_completing() -> bool:
    """Whether a shell has started this process to ask what may come next."""
    return "_ARGCOMPLETE" in os.environ
