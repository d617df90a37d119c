"""Reads a live master, its agents and this machine's flags, and prints the findings. Every request is a read."""

import argparse
import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from google.protobuf.message import DecodeError
from yarl import URL

from offerd.cli.exits import Exit, UsageError
from offerd.cli.setup.import_check import settings, work
from offerd.cli.setup.import_check.findings import Finding, Verdict
from offerd.cli.terminal import formats
from offerd.cli.terminal.progress import ProgressBar
from offerd.cli.terminal.tables import note, print_json, print_table
from offerd.client.connection.http import Http
from offerd.client.connection.master import MasterConnection
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.master.flags import MasterFlags
from offerd.model.errors import ForbiddenError, OfferdError
from offerd.model.services import address_of
from offerd.wire.proto import agent_pb2, master_pb2
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.text import mend_text

PLACES_SHOWN = 3
_GET_EXECUTORS = agent_pb2.Call(type=agent_pb2.Call.GET_EXECUTORS).SerializeToString()


class _Flags(msgspec.Struct):
    flags: dict[str, str]


@dataclass
class _Survey:
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)  # What was read, in words.
    executors: dict[work.ExecutorKey, pb.ExecutorInfo] = field(default_factory=dict)
    agents: dict[str, AgentFlags] = field(default_factory=dict)


def run(options: argparse.Namespace) -> int:
    survey, folders = _Survey(), options.flags_dir or settings.packaged_folders()
    if not (options.source or folders):
        raise UsageError("There is nothing to check. Give --from, --flags_dir or both.")
    if options.source:
        asyncio.run(_read_cluster(options.source, survey))
    if folders:
        survey.findings += settings.of_folders(folders)
        survey.checked += map(str, folders)
    findings = sorted(survey.findings, key=lambda it: (list(Verdict).index(it.verdict), *it[1:]))
    if options.json:
        print_json([it._asdict() for it in findings])
    else:
        _print(findings)
    counts = Counter(it.verdict for it in findings)
    totals = ", ".join(f"{verdict}: {counts[verdict]:,}" for verdict in Verdict)
    note(f"Checked {', '.join(survey.checked)}. {totals.capitalize()}. Nothing was changed.")
    return Exit.REFUSED if counts[Verdict.REFUSED] else 0


async def _read_cluster(address: str, survey: _Survey) -> None:
    async with MasterConnection(address) as master, Http("agent", master.login) as http:
        state = mend_text((await master.call(master_pb2.Call(type=master_pb2.Call.GET_STATE))).get_state)
        try:
            reported = (await master.call(master_pb2.Call(type=master_pb2.Call.GET_FLAGS))).get_flags.flags
            survey.findings += settings.of_daemon(MasterFlags, {it.name: it.value for it in reported}, "master")[1]
        except ForbiddenError as error:
            survey.findings.append(Finding(Verdict.UNCHECKED, "setting", "all", "master", str(error)))
        scheme, agents = (await master.leader.url()).scheme, state.get_agents.agents
        with ProgressBar("Checking agents", len(agents)) as bar:
            for done, read in enumerate(asyncio.as_completed([_read_agent(http, scheme, it, survey) for it in agents])):
                await read
                bar.update(done + 1)
    survey.findings += work.of_cluster(state, survey.executors, survey.agents)
    counts = {
        "agent": len(agents),
        "framework": len(state.get_frameworks.frameworks),
        "task": len(state.get_tasks.tasks),
    }
    survey.checked += ["the master", *(formats.count(count, name) for name, count in counts.items())]


async def _read_agent(http: Http, scheme: str, agent: master_pb2.Response.GetAgents.Agent, survey: _Survey) -> None:
    hostname, agent_id = agent.agent_info.hostname, agent.agent_info.id.value
    try:
        url = URL(f"{scheme}://{address_of(agent.pid)}") / agent.pid.rpartition("@")[0]
        reported = msgspec.json.decode(await http.fetch(url / "flags", None, {}), type=_Flags).flags
        survey.agents[agent_id], found = settings.of_daemon(AgentFlags, reported, hostname)
        survey.findings += found
        answer = mend_text(agent_pb2.Response.FromString(await http.fetch(url / "api/v1", _GET_EXECUTORS)))
    except (OfferdError, ValueError, msgspec.DecodeError, DecodeError) as error:
        reason = f"its flags, or its tasks' URIs and variables, were not read. {error}"
        survey.findings.append(Finding(Verdict.UNCHECKED, "agent", hostname, agent_id, reason))
        return
    for info in (it.executor_info for it in answer.get_executors.executors):
        survey.executors[agent_id, info.framework_id.value, info.executor_id.value] = info


def _print(findings: Sequence[Finding]) -> None:
    """A setting that many agents have is one row."""
    places = defaultdict(list)
    for it in findings:
        places[it.verdict, it.kind, it.name, it.reason].append(it.place)
    rows = []
    for (verdict, kind, name, reason), where in places.items():
        more = f" and {len(where) - PLACES_SHOWN:,} more" * (len(where) > PLACES_SHOWN)
        rows.append((verdict, kind, name, ", ".join(where[:PLACES_SHOWN]) + more, reason))
    if rows:
        print_table(("VERDICT", "KIND", "NAME", "WHERE", "REASON"), rows)
