"""Traces as Slurm and Kubernetes export them."""

from math import inf

import pytest

from offerd.simulator.whatif.scenario.reader import ScenarioOptions, read_scenario

SACCT = """\
JobID|JobName|Account|AllocCPUS|ReqCPUS|NNodes|ReqMem|Submit|Start|End|Elapsed|Timelimit|Priority|Constraints|CPUTime|
501|x|physics|4|3|1|4Gc|2026-03-01T10:00:00|2026-03-01T10:00:05|2026-03-01T10:49:27|49:22|01:00:00|4294901759|a&b|1|
501.batch|batch|physics|4|3|1|4Gc|2026-03-01T10:00:05|2026-03-01T10:00:05|2026-03-01T10:49:27|49:22|||||
502_3|x|bio|64|64|2|100Gn|2026-03-01T10:10:00|2026-03-01T10:10:05|Unknown|1-00:00:00|UNLIMITED|1|||
502_3.0|x|bio|64|64|2||2026-03-01T10:10:00|2026-03-01T10:10:05|Unknown|1-00:00:00|||||
503_[1-9]|x|bio|0|1|1|0?|2026-03-01T10:10:00|None|Unknown|00:00:00|Partition_Limit|1|||
"""
PLAIN_SACCT = """\
JobID           Account  AllocCPUS     ReqMem              Submit    Elapsed
------------ ---------- ---------- ---------- ------------------- ----------
501             physics          4        4Gc 2026-03-01T10:00:00      49:22
5012345.ext+    physics          4            2026-03-01T10:00:00      49:22
"""
TRES = """\
Partition|Submit|ElapsedRaw|TimelimitRaw|AllocTRES
gpu|1772359200|600|20|billing=8,cpu=8,gres/gpu:a100=4,gres/gpu=4,mem=64G,node=2
|1772359200|600||cpu=4,mem=32G,node=1
"""
KUBECTL = """\
NAMESPACE   NAME   CREATED                STARTED                FINISHED               CPU    MEMORY   GPU
ml          a      2026-03-01T10:00:00Z   2026-03-01T10:01:00Z   2026-03-01T11:01:00Z   500m   512Mi    0.5
web         b      2026-03-01T10:00:00Z   2026-03-01T10:01:00Z   <none>                 2      1Gi      <none>
"""
PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,creation_time,deletion_time,scheduled_time
a,6000,12288,1,460,,LS,10,110,20
b,88000,327680,8,1000,,LS,30,130,30
c,1000,1024,0,0,,BE,40,50,
"""


@pytest.mark.parametrize(
    ("text", "jobs", "notes"),
    [
        (
            SACCT,
            [("physics", 0, 2962, "cpus:4;mem:16G", 3600), ("bio", 600, 86400, "a gang of 2 x cpus:32;mem:100G", inf)],
            ["steps of other jobs are left out: 2", "never started are left out: 1", "'Priority', 'Constraints'"],
        ),
        (PLAIN_SACCT, [("physics", 0, 2962, "cpus:4;mem:16G", inf)], ["steps of other jobs are left out: 1"]),
        (TRES, [("*", 0, 600, "a gang of 2 x cpus:4;gpus:2;mem:32G", 1200)], ["steps of other jobs are left out: 1"]),
        (KUBECTL, [("ml", 0, 3600, "cpus:0.5;gpus:1;mem:512M", inf)], ["had not ended", "counts as a whole one"]),
        (
            PODS,
            [("*", 10, 90, "cpus:6;gpus:1;mem:12G", inf), ("*", 30, 100, "cpus:88;gpus:8;mem:320G", inf)],
            ["never started are left out: 1", "counts as a whole one, in lines: 1"],
        ),
        ("submit,end,cpus,time_limit\n5,65,250m,2m\n", [("*", 5, 60, "cpus:0.25", 120)], []),
        ("jobid,submit,duration,start\n1.1,0,9,x\n1.2,1,9,x\n", [("*", it, 9, "cpus:1", inf) for it in (0, 1)], []),
    ],
    ids=["sacct -p", "sacct", "tres", "kubectl", "pods", "an end time", "dots in the ids of another program"],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_exports(tmp_path, text, jobs, notes, line_end):
    (tmp_path / "s.toml").write_text('[[agents]]\nresources = "cpus:1"')
    (tmp_path / "trace").write_bytes(text.replace("\n", line_end).encode())
    scenario = read_scenario(ScenarioOptions(file=tmp_path / "s.toml", trace=tmp_path / "trace"))
    assert [
        (it.role, job.arrival, *job.durations, str(job.shape), job.shape.terms.time_limit)
        for it in scenario.workloads
        for job in it.jobs
    ] == jobs
    assert [words for words in notes if words not in " ".join(scenario.notes)] == []
