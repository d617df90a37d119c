import gzip

import pytest

from simulator.whatif.scenarios import column, toml, work

AGENT = "cpus:4;mem:8G"
CLEAN = "submit,duration,role,cpus,mem,tasks\n0,1200.5,web,1.5,2048,2\n60,600,équipe,4,512,1\n"


def replay(simulate, content, name="t.csv", **keys):
    (simulate.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return toml(AGENT, traces=[{"file": name, **keys}])


def test_a_csv_trace(simulate):
    result = simulate(replay(simulate, CLEAN))
    assert (result["seconds"], result["roles"]["équipe"]["wait"]["worst"]) == (1800.5, 1140.5)
    assert result["roles"]["web"]["held"] == pytest.approx({"cpus": 2, "mem": 2731}, rel=0.001)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n\n,,,,\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace("1200.5", "1.200,5").replace("1.5", "1,5").replace("2048", "2.048"),
        CLEAN.replace("1200.5", '"1,200.5"').replace("2048", '"2,048"').replace("web", ' "web"'),
        "Jobs of March\n\n" + CLEAN.replace("submit,duration,role", " Submit Time , RUN TIME (s),Role"),
        "submit,duration,role,cpus,Memory (GB),tasks\n0,20m0.5s,web,1.5,2,2.0\n1m,0:10:00,équipe,4,512M,\n",
        "submit,duration (ms),role,cpus,mem (bytes),tasks\n"
        "0,1.2005E+06,web,1.5,2.147483648e9,2\n60,6E+05,équipe,4,536870912,1\n",
        CLEAN.replace("\n0,", "\n2026-03-31 23:59:30,").replace("\n60,", "\n2026-04-01T02:00:30+02:00,"),
        CLEAN.replace("\n0,", "\n1800000000,").replace("\n60,", "\n1800000060,"),
        "submit,duration,role,cpus,mem,tasks\n60,600,équipe,4,512,1\n0,1200.5,web,1.5,2048,2",
    ],
)
def test_forms_that_spreadsheets_save(simulate, content):
    assert simulate(replay(simulate, content)) == simulate(replay(simulate, CLEAN))


def test_options_of_a_csv_trace(simulate):
    content = gzip.compress(b"When;Took;Team;mem;id\n0;1.024;a;1T;x\n2000;1;a;1T;y\n")
    columns = {"submit": "when", "duration": "took", "role": "team"}
    keys = {"columns": columns, "decimal": ",", "ignore": "mem", "speed": 2, "start": 100}
    report = simulate.report(replay(simulate, content, "t.csv.gz", **keys))
    assert report["notes"] == ["t.csv.gz: these columns are not read: 'id'."]
    assert (report["policies"][0]["seconds"], column(report["policies"][0], "finished")) == (1124, [2])


def test_dates_as_a_spreadsheet_has_them(simulate):
    local = replay(simulate, "submit,duration\n01.02.26 9:00,5\n02.02.26 9:00,5", date_format="%d.%m.%y %H:%M")
    assert simulate(local)["seconds"] == 86405
    assert simulate(replay(simulate, "submit (days),duration\n46000.25,5\n46001.25,5"))["seconds"] == 86405
    notes = simulate.report(replay(simulate, "submit,duration,role\n46000.25,5,web\n46001.25,5,Web"))["notes"]
    assert "head the column 'submit (days)'" in notes[0]
    assert notes[1] == "'Web' and 'web' are spelled differently, so they are two roles."


SWF = """; Version: 2.2
1   0 5 100  4 -1 1024 -1 -1      -1 1 7  1 -1 1 -1 -1 -1
2  10 0  50 -1 -1   -1  2 60 2097152 0 8  2 -1 1 -1 -1 -1
2  10 0  20  2 -1   -1  2 60      -1 2 8  2 -1 1 -1 -1 -1
3  20 9  -1 -1 -1   -1  8 60      -1 5 8  2 -1 1 -1 -1 -1

4  30 0   0  1 -1   -1 -1 -1      -1 1 9 -1 -1 1 -1 -1 -1
"""


@pytest.mark.parametrize(("name", "content"), [("t.swf", SWF), ("t.swf.gz", gzip.compress(SWF.encode(), mtime=0))])
def test_a_swf_trace(simulate, name, content):
    report = simulate.report(replay(simulate, content, name, role="hpc", role_from="group"))
    roles = report["policies"][0]["roles"]
    assert {role: (it["tasks"], it["wait"]["worst"]) for role, it in roles.items()} == {
        "hpc": (7, 90),
        "hpc/group1": (4, 0),
        "hpc/group2": (2, 90),
        "hpc/no-group": (1, 70),
    }
    assert roles["hpc/group2"]["held"]["mem"] == pytest.approx(2 * 2048 * 50 / 150, abs=0.01)
    assert len(report["notes"]) == 2


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.csv", "", "t.csv: it is empty"),
        ("t.csv", "submit,duration\n", "there are no jobs"),
        ("t.csv", "submit,duraton\n0,1\n", "line 1: there is no column 'duration'. Is it 'duraton'?"),
        ("t.csv", "submit,duration,cpsu\n0,1,2\n", "unknown column 'cpsu'. Did you mean 'cpus'?"),
        ("t.csv", "submit,duration,mem,memory\n0,1,2,3\n", "columns 'mem' and 'memory' are both mem"),
        ("t.csv", "submit,duration\n\n0,soon\n", "line 3, column 'duration': expected a time such as"),
        ("t.csv", "submit,duration\n0,-1\n", "line 2, column 'duration': expected a time"),
        ("t.csv", "submit,duration\n0,nan\n", "line 2, column 'duration': expected a time"),
        ("t.csv", "submit,duration\n0,\n", "line 2, column 'duration': it is empty"),
        ("t.csv", "submit,duration\n0,1,5\n", "line 2: it has 3 cells, and the header 2"),
        ("t.csv", "submit;duration\n0;1,024\n", "could be for decimals or thousands"),
        ("t.csv", "submit,duration\n01/02/2026 10:00,1\n", "for others, put date_format = "),
        ("t.csv", "submit,duration\n0,1\n2026-01-02,1\n", "some submit times are dates"),
        ("t.csv", "submit,duration,role\n0,1,my team\n", "line 2, column 'role': Role 'my team' contains white"),
        ("t.csv", 'submit,duration,note\n0,1,"open\n1,1,x\n', "line 2: a quote is not closed"),
        ("t.csv", "submit,duration,cpus\n0,1,0\n", "line 2: a task needs some resources"),
        ("t.csv", CLEAN.encode("cp1252"), "line 3: this is not UTF-8 text"),
        ("t.csv", b"PK\3\4\x14\0\xff", "it is a workbook"),
        ("t.swf", "1 0 5 100\n", "line 1: a job has 18 fields"),
        ("t.swf", SWF.replace("100", "1,5"), "line 2: field 4 is not a number"),
        ("t.swf.gz", gzip.compress(SWF.encode(), mtime=0)[:40], "it is not a whole gzip file"),
    ],
)
def test_errors_in_a_trace(simulate, name, content, expected):
    assert expected in simulate.error(replay(simulate, content, name))


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (toml(AGENT, work(durration=1)), "s.toml: workloads[1]: unknown key 'durration'. Did you mean 'duration'?"),
        (toml(AGENT, work(), untill=1), "s.toml: unknown key 'untill'. Did you mean 'until'?"),
        (toml(AGENT, work(until=1)), "'until' belongs at the top of the file"),
        (toml(AGENT, {"role": "a"}), "workloads[1]: 'duration' is missing"),
        (toml(AGENT, work(), work(mem="lots")), "workloads[2].mem: expected a size such as 512 (megabytes) or 2G"),
        (toml(AGENT, work(duration={"exponental": 1})), "Did you mean 'exponential'?"),
        (toml(AGENT, work(duration={"uniform": [2, 1]})), "duration.uniform: expected the lowest and the highest"),
        (toml(AGENT, work(duration="forever")), "tasks that run forever need an end"),
        (toml(AGENT, work(every=1)), "the jobs would never stop coming"),
        (toml(AGENT, work(jobs=100, tasks=10**6)), "at most 2,000,000 jobs and 10,000,000 tasks"),
        (toml(AGENT, work(gang=True, revocable=True)), "a gang is a request"),
        (toml(AGENT, work(same="rack")), "are for gangs"),
        (toml(AGENT, work(constraints="rack")), "Write it as rack=r1"),
        (toml(AGENT, work(name="\x1b[2J")), r"not '\x1b[2J'"),
        (toml(AGENT), "there is no work"),
        (toml([], work()), "there are no agents"),
        (toml("cpus:four", work()), "agents[1].resources: The amount 'four'"),
        (toml(AGENT, work(), roles={"a": {"weight": 0}}), "roles.a.weight: Invalid weight 0"),
        (toml(AGENT, work(), roles={"a": {"b": {"weight": 2}}}), 'write [roles."a/b"]'),
        (toml(AGENT, work(), roles={"a/b": {"guarantee": "cpus:1"}}), "Raise the guarantee of 'a'"),
        (toml(AGENT, work(), policy={"fair_share_halflife": "1h"}), "Did you mean 'fair_share_half_life'?"),
        (toml(AGENT, work(), policy={"allocator": "nothing:Here"}), "policy.allocator: Cannot load the allocator"),
        (toml(AGENT, traces=[{"file": "absent.csv"}]), "Cannot read absent.csv"),
        ("[[workloads]]\nmem = 2G\n", "(at line 2, column 8): 'mem = 2G'. Text needs straight quotes"),
    ],
)
def test_errors_in_a_scenario(simulate, scenario, expected):
    assert expected in simulate.error(scenario)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_scenario_from_a_windows_editor(simulate, encoding):
    scenario = toml(AGENT, work())
    assert simulate(scenario.replace("\n", "\r\n").encode(encoding)) == simulate(scenario)


def test_likely_mistakes_are_pointed_out(simulate):
    notes = simulate.report(toml(AGENT, work("batch")), "--limit", "bacth=cpu:1", "--guarantee", "batch=cpus:5")[
        "notes"
    ]
    assert notes == [
        "Role 'bacth' is changed, but has no work. Did you mean 'batch'?",
        "Quota names 'cpu', which no agent has. Did you mean 'cpus'?",
        "The guarantees come to cpus:5, more than the cluster has. A master needs --force.",
    ]
