"""`offerd submit`, `jobs`, `wait`, `cancel` and `resubmit`."""

import argparse
from collections.abc import Sequence
from functools import partial

import msgspec

from offerd.cli.confirm import confirm
from offerd.cli.exits import Exit, UsageError
from offerd.cli.operating import limit_of, print_one, print_page, waiting
from offerd.cli.options import Parser, checked
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_fields, print_json, print_table, say
from offerd.cli.work.jobs import common
from offerd.cli.work.task_options import add_task_options, advice_on_files, parse_with_command, template_of
from offerd.client.racing import map_concurrently
from offerd.client.records import Page
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import ConflictError, InvalidError
from offerd.model.listings.jobs import AttemptState, JobRecord, JobState
from offerd.model.parsers import integer
from offerd.model.units import parse_time

ATTEMPTS_SHOWN = 20

_JOB = "a job's ID, or a name, which stands for your latest job of that name"
_EXIT_CODES = (
    "The exit code is 0 if every job succeeded. Otherwise it is that of the first task to fail, in the first job that "
    "did not succeed, or 1 if there is none. It is 125 if the wait itself failed."
)


def submit(arguments: Sequence[str]) -> int:
    parser = Parser(
        "submit",
        "offerd submit [OPTIONS] [--] COMMAND [ARGUMENT...]",
        "The command runs as under 'offerd run', with OFFERD_JOB_ID too. Only the job's ID is printed on stdout.",
    )
    parser.add_master()
    add = parser.add_argument
    add("--name", help="the job's name (default: the program's)")
    add("--retries", type=checked(integer(0, 1000)), metavar="N", help="run a task that fails up to N more times")
    add("--backoff", type=checked(parse_time), metavar="TIME", help="the wait before a first retry (default: 1s)")
    add("--max-running", type=checked(integer(1)), metavar="N", help="run at most N of the tasks at a time")
    parser.add_name("--after", "job", action="append", help="start only once this job has succeeded")
    _add_submission(parser)
    add_task_options(parser)
    options = parse_with_command(parser, arguments)
    return common.with_client(options, _submit)


async def _submit(client: JobsClient, options: argparse.Namespace) -> int:
    from offerd.client.jobs.definitions import BatchJob, check_name

    own = {name: value for name in ("retries", "backoff", "max_running") if (value := vars(options)[name]) is not None}
    after = [name for names in options.after or () for name in names.split(",")]
    try:
        settings = BatchJob(**msgspec.structs.asdict(template_of(options)), **own, after=after)
        name = None if options.name is None else check_name(options.name)
    except InvalidError as error:
        raise UsageError(str(error)) from None
    job = await client.submit(settings, name=name, token=options.token)
    say(job.id)
    if advice := advice_on_files(settings):
        note(advice)
    if job.state is JobState.SKIPPED and not options.wait:
        note(_describe_failure(job))
    await common.warn_of_obstacle(client, f"Job {job.id}", settings, job.role)
    return await after_submission(client, options, job)


def resubmit(arguments: Sequence[str]) -> int:
    parser = Parser("resubmit", epilog="The new job has the same settings, apart from --after. Its ID is printed.")
    parser.add_name("job", help=_JOB)
    parser.add_argument("--failed", action="store_true", help="only the tasks that did not succeed, with their indexes")
    _add_submission(parser)
    parser.add_master()
    return common.with_client(parser.parse_args(arguments), _resubmit)


async def _resubmit(client: JobsClient, options: argparse.Namespace) -> int:
    say((job := await client.resubmit(options.job, only_failed=options.failed, token=options.token)).id)
    return await after_submission(client, options, job)


def _add_submission(parser: Parser) -> None:
    parser.add_argument(
        "--token", type=checked(_token), metavar="TEXT", help="a repeat with the same token makes no second job"
    )
    parser.add_wait("for the job to end, and exit as 'offerd wait' does")


def _token(text: str) -> str:
    if not text:  # As from a variable that is not set, which would then prevent no second job.
        raise ValueError("expected some text")
    return text


async def after_submission(client: JobsClient, options: argparse.Namespace, job: JobRecord) -> int:
    async with waiting(options, "The job goes on."):
        return await wait_for_jobs(client, [job.id]) if options.wait else 0


def wait(arguments: Sequence[str]) -> int:
    parser = Parser("wait", epilog=_EXIT_CODES)
    parser.add_name("job", nargs="+", help=_JOB)
    parser.add_timeout()
    parser.add_master()
    return common.with_client(parser.parse_intermixed_args(arguments), _wait)


async def _wait(client: JobsClient, options: argparse.Namespace) -> int:
    async with waiting(options, "The work goes on."):
        return await wait_for_jobs(client, options.job)


async def wait_for_jobs(client: JobsClient, names: Sequence[str]) -> int:
    """Say which of the jobs did not succeed, and return the exit code."""
    status = 0
    for job in {it.id: it for it in await map_concurrently(partial(client.job, explain=False), names)}.values():
        if not job.ended:
            async with common.showing_progress(partial(client.job, job.id)):
                job = await client.wait(job)
        if job.state is not JobState.SUCCEEDED:
            note(_describe_failure(job))
            status = status or job.exit_code or Exit.FAILURE
    return status


def _describe_failure(job: JobRecord) -> str:
    if job.state is not JobState.FAILED:
        return f"{common.title(job)} was {job.state}. {job.reason}"
    tasks = f": {job.failed:,} of {job.count:,} tasks" * (job.count > 1)
    advice = f" 'offerd logs {job.id}' has its output." * (job.exit_code is not None)
    advice = f" 'offerd jobs {job.id}' lists its attempts." if job.count > 1 else advice
    return f"{common.title(job)} failed{tasks}. {job.reason.rstrip('.')}.{advice}"


def cancel(arguments: Sequence[str]) -> None:
    parser = Parser("cancel", epilog="Jobs that come after it are skipped. A schedule goes on: see 'offerd pause'.")
    parser.add_name("job", nargs="+", help=_JOB)
    parser.add_detach()
    parser.add_yes()
    parser.add_master()
    common.with_client(parser.parse_intermixed_args(arguments), _cancel)


async def _cancel(client: JobsClient, options: argparse.Namespace) -> None:
    # A wrong name cancels nothing.
    found = {it.id: it for it in await map_concurrently(partial(_find, client), options.job)}
    for job in (it for it in found.values() if it.ended):
        say(f"{common.title(job)} has ended already: {job.state}.")
    if not (jobs := [it for it in found.values() if not it.ended]):
        return
    named = f"job{'s' * (len(jobs) > 1)} {formats.first_few([f'{it.id} ({it.name})' for it in jobs])}"
    confirm(options, f"cancel {named}, and kill {formats.count(sum(it.running for it in jobs), 'running task')}")
    cancelled = await common.followers_first(client.cancel, {it.id: it.after for it in jobs})
    async with waiting(options, "The tasks are still being killed."):
        await map_concurrently(client.wait, () if options.detach else cancelled)
    say(f"Cancelled {named}.")


async def _find(client: JobsClient, name: str) -> JobRecord:
    if isinstance(work := await common.find_work(client, name), JobRecord):
        return work
    raise ConflictError(f"{name!r} is a service. Use 'offerd remove' or 'offerd scale', or name a job by its ID.")


def jobs(arguments: Sequence[str]) -> None:
    parser = Parser("jobs", epilog="The latest job comes first. DONE counts the tasks that have succeeded.")
    parser.add_name("job", nargs="?", help="show this job in full, with its latest attempts")
    parser.add_states(("active", *JobState))
    parser.add_argument("--user", help="only this user's jobs")
    parser.add_argument("--failed", action="store_true", help="only jobs that failed or, of one job, attempts")
    parser.add_listing()
    common.with_client(parser.parse_args(arguments), _show)


async def _show(client: JobsClient, options: argparse.Namespace) -> None:
    if options.job:
        await _show_one(client, options)
        return
    state = JobState.FAILED if options.failed else options.state.replace("active", "waiting,running")
    print_page(options, await client.jobs(state=state, user=options.user, limit=limit_of(options)), "jobs", print_jobs)


async def _show_one(client: JobsClient, options: argparse.Namespace) -> None:
    job, most = await client.job(options.job), ATTEMPTS_SHOWN if options.limit is None else options.limit
    attempts = await common.first_attempts(
        client, job, most and most + 1, AttemptState.FAILED if options.failed else None
    )
    shown = attempts[: most or None]
    if options.json:
        print_json(msgspec.structs.asdict(job) | {"attempts": shown})
    else:
        print_one(options, job, _print_job)
    if not (options.json or options.quiet):
        common.print_attempts(shown)
    if len(shown) < len(attempts) and not options.quiet:
        note(f"These are the latest {most:,} attempts. --limit 0 shows all, and --failed those that failed.")


def print_jobs(jobs: Page[JobRecord] | Sequence[JobRecord]) -> None:
    rows = (
        (
            it.id,
            it.name,
            it.state,
            it.user,
            f"{it.succeeded}/{it.count}",
            str(it.running),
            str(it.failed),
            formats.age(it.submitted),
            common.lasted(it.started, it.ended),
            it.wait.reason if it.wait else it.reason,
        )
        for it in jobs
    )
    headings = ("ID", "NAME", "STATE", "USER", "DONE", "RUNNING", "FAILED", "AGE", "TIME", "WHY")
    print_table(headings, rows, spare=("USER", "TIME", "FAILED"))


def _print_job(job: JobRecord) -> None:
    counts = {name: getattr(job, name) for name in ("succeeded", "failed", "running", "waiting")}
    tasks = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    print_fields(
        {
            "ID": job.id,
            "Name": job.name,
            "State": job.state,
            "Why it waits": common.wait_text(job),
            "Cause": job.reason,
            "Tasks": f"{job.count:,}" + f": {tasks}" * bool(tasks),
            "Exit code": job.exit_code,
            "User": job.user,
            "Role": job.role,
            "After": ", ".join(job.after),
            "Due": formats.moment(job.due),
            "Submitted": formats.moment_and_age(job.submitted),
            "Started": formats.moment_and_age(job.started),
            "Ended": formats.moment_and_age(job.ended),
            **common.settings_fields(job.settings, "after"),
        }
    )
