"""`offerd why`."""

import argparse
import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from offerd.cli.options import Parser
from offerd.cli.terminal.tables import print_json, say
from offerd.cli.work.jobs.common import find_work, with_client
from offerd.client.operator.lookup import find_framework
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import NotFoundError, OfferdError, UnsupportedError
from offerd.model.listings.jobs import JobRecord, ServiceRecord, Wait

NAMESAKE_SECONDS = 2  # The master's answer does not wait longer for the jobs framework's.


def main(arguments: Sequence[str]) -> None:
    parser = Parser("why")
    words = "a job's ID or name, a service, a role, or a framework's name or ID or its start"
    parser.add_name("name", "job,service,framework,role", metavar="JOB|SERVICE|FRAMEWORK|ROLE", help=words)
    parser.add_master()
    parser.add_json()
    options = parser.parse_args(arguments)
    answer = with_client(options, _ask)
    if options.json:
        print_json(answer)
        return
    for subject in answer["subjects"]:
        its_id = f" ({subject['id']})" if "id" in subject else ""
        say(f"{subject['kind'].capitalize()} {subject['name']!r}{its_id}:")
        for line in _lines(subject) if subject["reasons"] else ["Nothing holds it back."]:
            say(f"  {line}")


def _lines(subject: dict[str, Any]) -> Iterator[str]:
    """Each deciding reason, with its remedy and its outlook, and then what else stands in the same way."""
    reasons = subject["reasons"]
    has_several = sum(bool(it.get("deciding")) for it in reasons) > 1
    for number, reason in enumerate(reasons):
        if number and not reason.get("deciding") and reason["code"] != "left_out":
            yield f"  {'' if reason['code'] == 'waiting' else 'Also: '}{reason['message']}"
            continue
        whose = reason.get("framework_name") if subject["kind"] == "role" else None
        which = (reason.get("request") or reason.get("role")) if has_several and not whose else None
        yield "".join(f"{it!r}: " for it in (whose, which) if it) + reason["message"]
        if "remedy" in reason:
            yield f"  Remedy: {reason['remedy']}"
        if "outlook" in reason:
            yield f"  {reason['outlook']}"


def _about(work: JobRecord | ServiceRecord) -> dict[str, Any]:
    """A job or a service, in the form of the master's subjects."""
    wait = work.wait or Wait(f"It waits for nothing: its state is '{work.state}'.", code=work.state)
    parts = {"code": wait.code or "own", "message": wait.reason, "outlook": wait.outlook, "remedy": wait.remedy}
    reasons = [{name: it for name, it in parts.items() if it} | {"deciding": True}]
    reasons += [{"code": "failure", "message": work.reason}] * bool(work.reason)
    kind = {"kind": "job", "id": work.id} if isinstance(work, JobRecord) else {"kind": "service"}
    return kind | {"name": work.name, "reasons": reasons}


async def _ask(client: JobsClient, options: argparse.Namespace) -> dict[str, Any]:
    try:
        answer = await client.why(options.name)
    except NotFoundError:
        with suppress(NotFoundError, UnsupportedError):
            if not options.name.startswith("0"):  # Such as 0012, which is a framework's short ID.
                return {"subjects": [_about(await find_work(client, options.name, explain=True))]}
        try:
            framework = await find_framework(client, options.name)
        except NotFoundError:
            raise NotFoundError(
                f"No job, service, framework or role is called {options.name!r}. "
                "'offerd jobs', 'services', 'frameworks' and 'roles' list them, and 'offerd schedules' the next runs."
            ) from None
        if framework.state == "completed":
            raise NotFoundError(f"Framework {framework.name!r} has completed, so it waits for nothing.") from None
        return await client.why(framework.id)
    # A service or a job may have the name of its role.
    with suppress(OfferdError, TimeoutError):
        async with asyncio.timeout(NAMESAKE_SECONDS):
            work = await find_work(client, options.name, explain=True)
        if work.wait:
            answer["subjects"].insert(0, _about(work))
    return answer
