"""`offerd ps`."""

import argparse
from collections.abc import Sequence

from offerd.cli.operating import limit_of, operate, print_one, print_page
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_fields, print_table
from offerd.client.operator.lookup import find_agent, find_framework, locate_task
from offerd.client.operator.operator import Operator
from offerd.client.records import Page
from offerd.model.listings.records import TaskDetail, TaskRecord

_STATES = (
    *("active", "ended", "staging", "starting", "running", "killing", "finished", "failed", "killed", "error"),
    *("lost", "dropped", "unreachable", "gone", "gone_by_operator", "unknown"),
)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("ps", epilog="Live tasks come first, and the newest of them first.")
    parser.add_name("task", nargs="?", help="show this task in full, with its history")
    parser.add_states(_STATES, all_means="also list tasks that have ended")
    parser.add_name("--framework", help="only this framework's tasks")
    parser.add_name("--agent", help="only this agent's tasks")
    parser.add_name("--role", help="only this role's tasks, and those of the roles below it")
    parser.add_listing("an ID or a name")
    operate(parser.parse_args(arguments), _show)


async def _show(operator: Operator, options: argparse.Namespace) -> None:
    if options.task:
        print_one(options, await locate_task(operator, options.task, options.framework), _print_task)
        return
    framework = await find_framework(operator, options.framework) if options.framework else None
    shows_all = options.all or (framework and framework.state == "completed")
    page = await operator.tasks(
        state=options.state or ("" if shows_all else "active"),
        framework=framework.id if framework else "",
        agent=(await find_agent(operator, options.agent, or_departed=True)).id if options.agent else "",
        role=options.role or "",
        search=options.search,
        limit=limit_of(options),
    )
    print_page(options, page, "tasks", _print_tasks)
    if not (page or shows_all or options.state or options.json or options.quiet):
        note("No live task matches. --all also lists those that have ended.")


def _print_tasks(tasks: Page[TaskRecord]) -> None:
    has_ports, has_trouble = any(task.ports for task in tasks), any(map(_trouble, tasks))
    rows = (
        (
            task.id,
            task.name,
            _state(task),
            task.framework_name,
            task.role,
            task.hostname,
            *(formats.amount(name, task.resources.get(name, 0)) for name in ("cpus", "mem")),
            *[_ports(task)] * has_ports,
            formats.age(task.started),
            *[_trouble(task)] * has_trouble,
        )
        for task in tasks
    )
    headings = ["ID", "NAME", "STATE", "FRAMEWORK", "ROLE", "AGENT", "CPUS", "MEM"]
    headings += [*["PORTS"] * has_ports, "AGE", *["MESSAGE"] * has_trouble]
    print_table(headings, rows, spare=("FRAMEWORK", "ROLE", "MEM", "CPUS", "NAME"))


def _print_task(task: TaskDetail) -> None:
    print_fields(
        {
            "ID": task.id,
            "Name": task.name,
            "State": _state(task),
            "Job": task.job,
            "Service": task.service,
            "Framework": f"{task.framework_name} ({task.framework_id})",
            "Agent": f"{task.hostname or 'not in the cluster now'} ({task.agent_id})",
            "Role": task.role,
            "User": task.user,
            "Resources": formats.amounts({**task.resources, **({"ports": task.ports} if task.ports else {})}),
            "Image": task.image,
            "Executor": task.executor_id,
            "Labels": formats.labels(task.labels),
            "Started": formats.moment_and_age(task.started),
        }
    )
    print()
    rows = (
        (formats.moment(it.time), *map(formats.word, (it.state, it.source, it.reason)), it.message)
        for it in task.statuses
    )
    print_table(("TIME", "STATE", "SOURCE", "REASON", "MESSAGE"), rows)


def _ports(task: TaskRecord) -> str:
    """`[80-80, 8000-8009]` as `80,8000-8009`."""
    ranges = (it.split("-") for it in (task.ports or "").strip("[]").split(", "))
    return ",".join("-".join(dict.fromkeys(ends)) for ends in ranges)


def _trouble(task: TaskRecord) -> str | None:
    """Why the task failed, was killed or is unhealthy."""
    has_trouble = task.state != "TASK_FINISHED" if task.ended else task.healthy is False
    return task.message if has_trouble else None


def _state(task: TaskRecord) -> str:
    return "unhealthy" if task.healthy is False and task.state == "TASK_RUNNING" else formats.word(task.state)
