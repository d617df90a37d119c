"""Chronos's jobs, as the settings of jobs."""

import re
from datetime import UTC, datetime

from offerd.client.workloads.files import translation
from offerd.client.workloads.files.translation import Fields, Table

_REPORTED = ("successCount", "errorCount", "lastSuccess", "lastError", "errorsSinceLastSuccess")
_SCHEDULE = re.compile(
    r"R(?P<runs>\d{0,9})/(?P<start>[^/]*)/P(?:(?P<years>\d+)Y)?(?:(?P<months>\d+)M)?(?:(?P<weeks>\d+)W)?"
    r"(?:(?P<days>\d+)D)?(?:T(?:(?P<hours>\d+)H)?(?:(?P<minutes>\d+)M)?(?:(?P<seconds>\d+)S)?)?"
)
_UNITS = {"hours": "h", "minutes": "m", "seconds": "s"}
# Java's short names, which the database of time zones lacks.
_ZONES = {"PST": "America/Los_Angeles", "CST": "America/Chicago", "JST": "Asia/Tokyo", "IST": "Asia/Kolkata"}


def translate(job: Fields) -> tuple[str, Table]:
    job.path = (name := job.get("name", ""),)
    # Chronos takes 0 for its defaults.
    sizes = {key: job.get(key, 0.0) or usual for key, usual in (("cpus", 0.1), ("mem", 128.0), ("disk", 256.0))}
    table: Table = {
        "command": [],
        "paused": job.get("disabled", False),
        **_timing(job),
        **sizes,
        "gpus": job.get("gpus", 0),
        **_container(job.part("container")),
    }
    table |= {"retries": job.get("retries", 2), "overlap": job.get("concurrent", False)}
    table |= {"priority": int(job.get("highPriority", False)), "fetch": translation.uris(job)}
    table |= translation.placement(job)
    table["command"] = _command(job, table)
    env = {it.get("name", ""): it.get("value", "") for it in job.parts("environmentVariables")}
    env |= {"CHRONOS_JOB_NAME": name, "CHRONOS_JOB_OWNER": job.get("owner", "")}
    env |= {f"CHRONOS_RESOURCE_{key.removesuffix('s').upper()}": str(size) for key, size in sizes.items()}
    table |= {"env": env, "env_from": {"HOST": "host", "mesos_task_id": "task_id"}}
    table["labels"] = {key: text for key in ("description", "ownerName") if (text := job.get(key, ""))}
    job.skip(*_REPORTED)
    job.ignore("owner", "No mail is sent about failures. 'offerd jobs --failed' lists them.")
    job.ignore("epsilon", "After an outage, the last run that was missed is made however late. See `catch_up`.")
    job.ignore("runAsUser", translation.RUNS_AS_SUBMITTER)
    job.ignore("softError", "A job that comes after one that failed is skipped.")
    job.ignore("async", "A run has ended when its command has.")
    job.finish()
    return translation.name_for(name), table


def _command(job: Fields, table: Table) -> list[str]:
    command = job.get("command", "")
    if re.fullmatch(r"(https?|ftp)://\S+", command):
        table["fetch"].append(command)
        return ["./" + command.rpartition("/")[2]]
    if not (job.get("shell", True) and command):
        return [command] * bool(command) + job.get("arguments", [], list[str])
    job.ignore("arguments", "A command in a shell takes none. Put them in the command, or set 'shell' to false.")
    return translation.in_shell(command, table)


def _container(container: Fields) -> Table:
    is_docker = container.choice("type", "DOCKER", "MESOS") == "DOCKER"
    network = container.choice("network", "host", "bridge", "user", "none")
    names = [it.get("name", "") for it in container.parts("networkInfos")] or [container.get("networkName", "")]
    return {
        "image": (image := container.get("image", "")),
        "pull": container.get("forcePullImage", False),
        "docker": translation.docker_options(container) if image and is_docker else None,
        "network": names[0] or ("" if network in ("host", "user") else network),
        "volumes": [text for it in container.parts("volumes") for text in translation.volume(it)],
    }


def _timing(job: Fields) -> Table:
    """A job with parents follows them, and one with no schedule runs once."""
    if parents := job.get("parents", [], list[str]):
        job.ignore("schedule", "A job with parents runs whenever they have.")
        return {"after": [translation.name_for(it) for it in parents]}
    zone = job.get("scheduleTimeZone", "")
    if not (text := job.get("schedule", "")):
        return {}
    if text.startswith("R0/"):
        job.note("schedule", "It has no runs left, so the job runs only when it is triggered.")
        return {"paused": True}
    try:
        if not (parts := _SCHEDULE.fullmatch(text.strip().upper())):
            raise ValueError(text)
        start = datetime.fromisoformat(parts["start"]) if parts["start"] else None
        if start:  # The time zone, if there is one, replaces the offset.
            start = start.replace(tzinfo=None) if zone else start.replace(tzinfo=start.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise job.mistake(
            "schedule", f"{text!r} is not a repeating interval, as R/2030-01-01T02:00:00Z/PT24H is."
        ) from None
    if (runs := int(parts["runs"] or 0)) == 1 and not start:
        return {}
    if runs and start and start.replace(tzinfo=UTC) < datetime.now(UTC):
        job.note("schedule", f"Its start has passed, and its {runs} runs are counted from when it is applied.")
    elif not start:
        job.note("schedule", "It has no start, so the first run comes one period after it is applied, and not at once.")
    period = {name: int(it or 0) for name, it in parts.groupdict().items() if name not in ("runs", "start")}
    return {
        "schedule": _period(job, period, start),
        "timezone": _ZONES.get(zone, zone),
        "start": start,
        "max_runs": runs,
    }


def _period(job: Fields, period: dict[str, int], start: datetime | None) -> str:
    """Days and months are those of the calendar, so they become cron expressions where there is one."""
    months, days = 12 * period["years"] + period["months"], 7 * period["weeks"] + period["days"]
    rest = "".join(f"{period[name]}{unit}" for name, unit in _UNITS.items() if period[name])
    if start and not rest:
        time = f"{start.second} " * bool(start.second) + f"{start.minute} {start.hour}"
        if not months and days in (1, 7):
            return f"{time} * * {'*' if days == 1 else start.isoweekday() % 7}"
        if months and not days and 12 % months == 0:
            due = ",".join(str(it) for it in range(1, 13) if (it - start.month) % months == 0)
            return f"{time} {start.day} {'*' if months == 1 else due} *"
    if months:
        raise job.mistake(
            "schedule", "A period of months needs a start, must divide a year, and can have nothing else."
        )
    if days and "scheduleTimeZone" in job:
        job.note("schedule", "Each day of this period has 24 hours, so runs do not follow daylight saving time.")
    return f"@every {f'{days}d' * bool(days) + rest or 0}"
