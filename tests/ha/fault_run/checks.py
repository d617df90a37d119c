"""What must always hold, according to the records that the tasks wrote. Each function yields what is wrong."""

from collections import Counter, defaultdict
from itertools import groupby

from offerd.wire.proto.master_pb2 import Call

ENDS = {"TASK_FAILED", "TASK_KILLED", "TASK_ERROR", "TASK_LOST", "TASK_DROPPED", "TASK_GONE", "TASK_GONE_BY_OPERATOR"}


def read_records(directory):
    """How often each task wrote `start`, `clash` and `end`."""
    records = defaultdict(Counter)
    for line in (directory / "records").read_text().splitlines():
        word, task = line.split()
        records[word][task] += 1
    return records


def safety_violations(records, work):
    yield from (f"{task} was started {count} times" for task, count in records["start"].items() if count > 1)
    yield from (f"{task} was given a port that another task held" for task in records["clash"])
    for task in work.launched:
        told = work.master_states[task].union(work.updates[task])
        if task in records["start"] and told & ENDS:
            yield f"{task} ran, and was reported as {told & ENDS}"
        if task not in records["end"] and "TASK_FINISHED" in told:
            yield f"{task} was reported as finished, and has not"


def unfinished_tasks(records, work):
    """Call this once all tasks have had time to end. An update may be repeated, but not after a later one."""
    for task in records["start"]:
        states = [state for state, _ in groupby(work.updates[task])]
        if task not in records["end"]:
            yield f"{task} never reached its end"
        elif states != ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]:
            yield f"the updates of {task} were {work.updates[task]}"


async def lost_changes(operator, work):
    confirmed = set(work.weights), set(work.quotas), set(work.reservations)  # More come during the reads.
    agents = (await operator.call(Call(type=Call.GET_AGENTS))).get_agents.agents
    stacks = [resource.reservations for agent in agents for resource in agent.total_resources]
    reservations = {label.key for stack in stacks for each in stack for label in each.labels.labels}
    kept = await operator.weights(), await operator.quotas(), reservations
    for kind, acknowledged, present in zip(("weights", "quotas", "reservations"), confirmed, kept, strict=True):
        if lost := acknowledged.difference(present):
            yield f"acknowledged {kind} are lost: {sorted(lost)}"


def exited_daemons(daemons):
    for daemon in daemons:
        if daemon.process.poll() is not None:
            yield f"{daemon.log.stem} has exited with {daemon.process.returncode}"


def logged_errors(daemons):
    for daemon in daemons:
        lines = daemon.log.read_text().splitlines()
        yield from (
            f"{daemon.log.name}: {line[:300]}" for line in lines if "level=error" in line or "Traceback" in line
        )
