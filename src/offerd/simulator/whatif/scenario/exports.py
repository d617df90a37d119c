"""What other schedulers export: the jobs of Slurm's `sacct`, and lists of Kubernetes pods.

An export is read as a CSV trace with more headings. `complete` then turns each of its rows into a trace's own fields.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from math import ceil
from typing import Any, NamedTuple

from offerd.simulator.whatif.scenario import values

# For each field, its headings, best first. One is used only if the trace has no column of the field's own name.
_HEADINGS = {
    "submit": "eligible creation_time creation_timestamp creationtimestamp created created_at",
    "start": "start start_time starttime scheduled_time started started_at startedat",
    "end": "end end_time endtime finish_time finished finished_at finishedat completion_time completiontime "
    "deletion_time deletion_timestamp deletiontimestamp",
    "duration": "elapsedraw",
    "time_limit": "timelimit timelimitraw active_deadline_seconds activedeadlineseconds",
    "role": "account namespace",
    "cpus": "alloccpus ncpus reqcpus cpu_milli milli_cpu millicpu millicpus millicores num_cpu num_cpus cpu_request "
    "cpu_requests requests_cpu",
    "mem": "reqmem memory_request memory_requests requests_memory mem_request",
    "gpus": "num_gpu num_gpus gpu_request gpu_requests nvidia_com_gpu allocgres reqgres",
    "gpu_part": "gpu_milli",
    "nodes": "nnodes allocnodes reqnodes",
    "tres": "alloctres reqtres",
    "job": "jobid jobidraw",
    "partition": "partition",
    "step": "jobname",
}
HEADINGS = {heading: name for name, headings in _HEADINGS.items() for heading in headings.split()}
UNITS = dict.fromkeys(("cpu_milli", "milli_cpu", "millicpu", "millicpus", "millicores", "gpu_milli"), "m")
UNITS["timelimitraw"] = "min"
ONLY_IN_SACCT = ("job", "partition", "step")
# sacct has columns of these names too, for its own computed priority and for features of nodes.
NOT_OURS_IN_SACCT = ("priority", "constraints")
UNKNOWN = frozenset({"unknown", "none", "<none>", "n/a", "nan", "null", "unlimited", "partition_limit", "invalid"})

_SACCT = {"alloccpus", "ncpus", "reqcpus", "reqmem", "alloctres", "reqtres", "nnodes", "timelimit", "elapsedraw"}
_RULER = re.compile(r"^( *-{3,})+ *$", re.MULTILINE)
_MINUTES = re.compile(r"\d{1,2}:[0-5]\d(\.\d+)?")
_STEP = re.compile(r"\d[\d_+]*\..+")
_SLURM_MEMORY = re.compile(r"([\d.]+[KMGT]?)([cn?])")
_THOUSANDS = re.compile(r"[\d.]+K")


class _PerUnit(NamedTuple):
    """Memory as Slurm wrote it before version 21.08."""

    megabytes: float
    is_per_cpu: bool  # Or else it is for each node.


def is_sacct(headings: Collection[str]) -> bool:
    return not _SACCT.isdisjoint(headings) or {"jobid", "elapsed"} <= {*headings}


def with_tabs(text: str) -> str:
    """Put tabs between the columns of a table that has a line of dashes under its header, as plain `sacct` prints."""
    if not (ruler := _RULER.search(text, 0, 2**14)) or len(spans := list(re.finditer("-+", ruler[0]))) < 2:
        return text
    lines = text.replace(ruler[0], "").split("\n")
    return "\n".join("\t".join(line[it.start() : it.end()] for it in spans) for line in lines)


def with_hours(time: str) -> str:
    """Slurm leaves the hours out of a short time."""
    return f"0:{time}" if _MINUTES.fullmatch(time) else time


def count(text: str) -> float:
    """Parse `4`, Kubernetes's `500m`, Slurm's `1.5K`, and its `gpu:2` or `gpu:a100:2`."""
    if text.startswith("gpu:"):
        return values.amount(text.partition(",")[0].rpartition(":")[2])
    if _THOUSANDS.fullmatch(text):
        return round(values.amount(text[:-1]) * 1024)
    return values.amount(text[:-1]) / 1000 if text.endswith("m") else values.amount(text)


def memory(text: str) -> float | _PerUnit:
    """Parse `4G`, Kubernetes's `512Mi`, and Slurm's `4Gc` and `16Gn`."""
    if match := _SLURM_MEMORY.fullmatch(text):
        return _PerUnit(values.megabytes(match[1]), match[2] == "c")
    return values.megabytes(text + "B" * text.endswith("i"))


def tres(text: str) -> dict[str, float]:
    """Parse Slurm's `billing=4,cpu=4,gres/gpu=1,mem=16G,node=1`."""
    if text.endswith("+"):
        raise ValueError("expected a whole list; sacct cuts long cells off unless it is given --parsable2")
    given = dict(item.partition("=")[::2] for item in text.split(","))
    names = {"cpu": "cpus", "gres/gpu": "gpus", "mem": "mem", "node": "nodes"}
    return {
        name: (values.megabytes if name == "mem" else count)(given[it]) for it, name in names.items() if it in given
    }


PARSERS: dict[str, Callable[[str], Any]] = {"mem": memory} | dict.fromkeys(("cpus", "gpus", "gpu_part", "nodes"), count)


class Completer:
    """Completes the rows of one trace, and counts what it leaves out or changes."""

    def __init__(self, columns: Collection[str], is_export: bool) -> None:
        self._columns, self._is_export = columns, is_export
        self._left_out, self._rounded = Counter[str](), 0

    def is_step(self, cells: Mapping[str, str]) -> bool:
        """Whether a row of sacct is a step of a job, which the job's own row includes."""
        if "job" in cells:
            is_step = bool(_STEP.fullmatch(cells["job"]))
        else:
            is_step = cells.get("partition") == "" or cells.get("step") in ("batch", "extern")
        self._left_out["are steps of other jobs"] += is_step
        return is_step

    def complete(self, fields: dict[str, Any]) -> bool:
        """Leave only a trace's own fields, or return False for a job that cannot be replayed."""
        start, end = fields.pop("start", None), fields.pop("end", None)
        if start is None and "start" in self._columns:
            return self._leave_out("never started")
        if (submit := fields.setdefault("submit", start)) is None:
            return self._leave_out("have no submit time")
        if "duration" not in fields:
            began = submit if start is None else start
            if end is None:
                return self._leave_out("had not ended")
            if end < began:
                return self._leave_out("end before they start")
            fields["duration"] = end - began
        fields |= fields.pop("tres", {}) | fields
        _divide_among_nodes(fields)
        if self._is_export and fields.get("cpus") == 0 and not (fields["duration"] and fields.get("mem")):
            return self._leave_out("were given no resources")
        part = fields.pop("gpu_part", 0)  # Of each of a pod's GPUs.
        if gpus := fields.get("gpus", part):
            fields["gpus"] = ceil(gpus)
            self._rounded += bool(gpus % 1 or part % 1)
        return True

    def notes(self) -> list[str]:
        notes = [f"lines that {why} are left out: {count:,}." for why, count in self._left_out.items() if count]
        rounded = f"a GPU is not shared, so a part of one counts as a whole one, in lines: {self._rounded:,}."
        return notes + [rounded] * bool(self._rounded)

    def _leave_out(self, why: str) -> bool:
        self._left_out[why] += 1
        return False


def _divide_among_nodes(fields: dict[str, Any]) -> None:
    """Slurm's sizes are of the whole job. One on several nodes becomes a gang with a task on each."""
    nodes = max(round(fields.pop("nodes", 1)), 1)
    if isinstance(mem := fields.get("mem"), _PerUnit):
        fields["mem"] = mem.megabytes * (fields.get("cpus", 1) if mem.is_per_cpu else nodes)
    if nodes > 1 and "tasks" not in fields:
        fields |= {name: fields[name] / nodes for name in ("cpus", "mem", "gpus") if name in fields}
        fields |= {"tasks": nodes, "gang": True, "one_per": "hostname"}
