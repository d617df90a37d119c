"""`offerd services`, `endpoints`, `scale` and `rollback`."""

import argparse
from collections.abc import Sequence
from functools import partial

from offerd.cli.operating import waiting
from offerd.cli.options import Parser, checked
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_fields, print_json, print_table, say
from offerd.cli.work.jobs import common
from offerd.client.workloads.client import JobsClient
from offerd.model.listings.jobs import AttemptState, ServiceRecord
from offerd.model.parsers import integer

FAILURES_SHOWN = 5


def services(arguments: Sequence[str]) -> None:
    parser = Parser("services", epilog="UPDATED counts the healthy instances that run the service's VERSION.")
    parser.add_name("service", nargs="?", metavar="NAME", help="show this service in full, with its instances")
    parser.add_json()
    parser.add_master()
    common.with_client(parser.parse_args(arguments), _show)


async def _show(client: JobsClient, options: argparse.Namespace) -> None:
    found = await (client.service(options.service) if options.service else client.services())
    if options.json:
        print_json(found)
    elif isinstance(found, list):
        _print_services(found)
    else:
        _print_service(found)
        common.print_attempts(await common.first_attempts(client, found, FAILURES_SHOWN, AttemptState.FAILED))


def _print_services(found: Sequence[ServiceRecord]) -> None:
    rows = (
        (
            it.name,
            it.state,
            f"{it.healthy}/{it.count}",
            str(it.updated),
            str(it.version),
            it.user,
            formats.age(it.changed),
            it.wait.reason if it.wait and (it.wait.framework_id or not it.reason) else it.reason,
        )
        for it in found
    )
    print_table(("NAME", "STATE", "HEALTHY", "UPDATED", "VERSION", "USER", "CHANGED", "WHY"), rows, spare=("USER",))


def _print_service(service: ServiceRecord) -> None:
    print_fields(
        {
            "Name": service.name,
            "State": service.state,
            "Why it waits": common.wait_text(service),
            "Cause": service.reason,
            "Healthy": f"{service.healthy:,} of {service.count:,}",
            "Version": service.version,
            "User": service.user,
            "Role": service.role,
            "Changed": formats.moment_and_age(service.changed),
            **common.settings_fields(service.settings),
        }
    )
    rows = [
        (
            *map(str, (it.index, it.number, it.version)),
            "healthy" if it.healthy else "starting" if it.state is AttemptState.RUNNING else it.state,
            it.hostname,
            it.endpoint,
            formats.age(it.started),
            it.task_id,
        )
        for it in service.instances or ()
    ]
    if rows:
        print()
        headings = ("INDEX", "ATTEMPT", "VERSION", "STATE", "AGENT", "ENDPOINT", "AGE", "TASK")
        print_table(headings, rows, spare=("TASK", "ATTEMPT"))


def endpoints(arguments: Sequence[str]) -> None:
    parser = _parser("endpoints")
    parser.add_json()
    options = parser.parse_args(arguments)
    found = common.with_client(options, lambda client, _: client.endpoints(options.service))
    if options.json:
        print_json(found)
    elif found:
        print("\n".join(found))
    else:
        note(f"No healthy instance has a port. 'offerd services {options.service}' shows the instances.")


def scale(arguments: Sequence[str]) -> None:
    parser = _parser("scale", "The next 'offerd apply' sets the count to the file's again.")
    parser.add_argument("count", type=checked(integer(0)), metavar="COUNT", help="how many instances to keep running")
    parser.add_wait("until there are so many, and all are healthy")
    common.with_client(parser.parse_args(arguments), _scale)


async def _scale(client: JobsClient, options: argparse.Namespace) -> None:
    service = await client.scale(options.service, options.count)
    say(f"Scaling service {service.name!r} to {formats.count(service.count, 'instance')}.")
    await _wait_if_asked(client, options, service)


def rollback(arguments: Sequence[str]) -> None:
    parser = _parser("rollback", "Each rollback goes one healthy version further back, as a rolling update.")
    parser.add_wait("until all instances run that version")
    common.with_client(parser.parse_args(arguments), _roll_back)


async def _roll_back(client: JobsClient, options: argparse.Namespace) -> None:
    service = await client.rollback(options.service)
    say(f"Rolling service {service.name!r} back to version {service.version}.")
    await _wait_if_asked(client, options, service)


def _parser(command: str, epilog: str | None = None) -> Parser:
    parser = Parser(command, epilog=epilog)
    parser.add_name("service", metavar="NAME", help="the service's name")
    parser.add_master()
    return parser


async def _wait_if_asked(client: JobsClient, options: argparse.Namespace, service: ServiceRecord) -> None:
    if options.wait:
        async with waiting(options, "The change goes on."):
            say(describe_health(await wait_for_service(client, service.name, service.version)))


async def wait_for_service(client: JobsClient, name: str, version: int | None) -> ServiceRecord:
    async with common.showing_progress(partial(client.service, name)):
        return await client.wait_for_service(name, version)


def describe_health(service: ServiceRecord) -> str:
    healthy = formats.count(service.healthy, "healthy instance")
    return f"{common.title(service)} has {healthy} of version {service.version}."
