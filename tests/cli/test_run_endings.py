"""However `offerd run` ends, it names what failed, shows all output, leaves nothing and has the right exit code."""

import re
import select
import signal

import pytest

from harness.cluster import is_running
from harness.waiting import TIMEOUT, becomes, eventually
from offerd.model.identifiers import is_start_of


@pytest.fixture
def agent(cluster, terminal):
    terminal.use(cluster.start_master(max_completed_tasks_per_framework=12).address)
    return cluster.add_agent(max_completed_executors_per_framework=2)


def test_the_one_failure_among_many_tasks_can_be_looked_into(terminal, cluster, agent):
    script = "test $OFFERD_TASK_INDEX != 3 || { echo oops; exit 9; }"
    result = terminal.run("run", "--count=36", "sh", "-c", script)
    assert result.returncode == 9
    task_id = re.search(r"1 of 36 tasks failed\. .*: offerd logs (\S+\.3)\n", result.stderr)[1]
    assert terminal.run("logs", task_id).stdout == "oops\n"
    listing = terminal.run("ps", "--state=failed")
    assert re.search(f"{task_id} .* failed .* exited with status 9", listing.stdout)
    assert re.search(r"Not listed: \d+ ended tasks", listing.stderr)
    all_ids = {f"{task_id.removesuffix('.3')}.{index}" for index in range(36)}
    dropped = terminal.run("logs", min(all_ids - cluster.master.task_states("completed_tasks").keys()))
    assert (dropped.returncode, "dropped" in dropped.stderr) == (5, True)


def test_a_prefix_does_not_end_inside_a_serial_number():
    for text, whole in [("job.7", "job.70"), ("job.7", "job.70.1"), ("node1", "node10.lan"), ("10.0.0.1", "10.0.0.12")]:
        assert not is_start_of(text, whole)
    for text, whole in [("job.7", "job.7.1"), ("job.", "job.70"), ("node", "node10"), ("1234", "12345678-9abc")]:
        assert is_start_of(text, whole)


def test_a_gang_exits_with_the_code_of_the_task_that_ended_it(terminal, cluster, agent):
    script = "test $OFFERD_TASK_INDEX = 1 || exec sleep 600; seq 300000; exit 3"  # Task 1's output is read last.
    result = terminal.run("run", "--gang", "--count=3", "sh", "-c", script)
    assert (result.returncode, result.stdout.count("\n")) == (3, 300_000)
    assert "1 of 3 tasks failed, which ended the gang and killed 2 more" in result.stderr
    assert cluster.master.frameworks() == {}


def test_a_drain_is_named_as_the_cause(terminal, agent):
    run = terminal.start("run", "sh", "-c", "trap 'exit 4' TERM; echo up; sleep 600 & wait", bufsize=0)
    run.stdout.readline()
    assert terminal.run("drain", agent.id, "--yes").returncode == 0
    assert b"drained" in run.communicate(timeout=TIMEOUT)[1]
    assert run.returncode == 4


def test_a_signal_while_the_master_restarts_still_ends_the_tasks(terminal, cluster, agent):
    run = terminal.start("run", "sh", "-c", "trap 'echo bye; exit' TERM; echo $$; sleep 600 & wait", bufsize=0)
    pid = int(run.stdout.readline())
    cluster.master.kill()
    run.send_signal(signal.SIGHUP)
    cluster.master.start()
    assert (run.communicate(timeout=TIMEOUT)[0], run.returncode) == (b"bye\n", 128 + signal.SIGHUP)
    assert not is_running(pid)
    assert cluster.master.frameworks() == {}


def test_output_is_whole_although_both_daemons_restart_while_it_is_copied(terminal, cluster, agent):
    run = terminal.start("run", "seq", "1000000", bufsize=0)
    first = run.stdout.read(1)
    becomes(lambda: list(cluster.master.task_states("completed_tasks").values()), ["TASK_FINISHED"])
    cluster.master.restart()
    agent.restart()
    rest = run.communicate(timeout=TIMEOUT)[0]
    assert (first + rest == b"".join(b"%d\n" % it for it in range(1, 1_000_001)), run.returncode) == (True, 0)


def test_a_teardown_by_an_operator_drops_no_output(terminal, cluster, agent, tmp_path):
    run = terminal.start("run", "--name=job", "sh", "-c", f"seq 500000; touch {tmp_path}/written; sleep 600")
    eventually((tmp_path / "written").exists)
    assert terminal.run("teardown", "job", "--yes").returncode == 0
    out, err = run.communicate(timeout=TIMEOUT)
    assert (out.count(b"\n"), run.returncode, b"removed" in err) == (500_000, 125, True)


@pytest.mark.parametrize("count", [1, 2])
def test_output_goes_on_when_its_agent_returns_on_another_port(terminal, cluster, agent, tmp_path, count):
    script = f"echo before; until test -e {tmp_path}/go; do sleep 0.05; done; echo after; "
    script += f"until test -e {tmp_path}/end; do sleep 0.05; done"
    run = terminal.start("run", f"--count={count}", "sh", "-c", script, bufsize=0)
    assert [run.stdout.readline() for _ in range(count)] == [b"before\n"] * count
    agent.kill()
    agent.port = agent.flags["port"] = cluster.new_agent().port
    agent.start()
    (tmp_path / "go").touch()
    assert select.select([run.stdout], [], [], TIMEOUT)[0]
    (tmp_path / "end").touch()
    assert (run.communicate(timeout=TIMEOUT)[0], run.returncode) == (b"after\n" * count, 0)


def test_a_gang_is_retried_whole(terminal, agent):
    script = """echo $OFFERD_TASK_RETRY
        case $OFFERD_TASK_RETRY.$OFFERD_TASK_INDEX in
            1.* | 0.0) ;; 0.1) sleep 0.3; exit 3 ;; *) exec sleep 600 ;; esac"""
    result = terminal.run("run", "--gang", "--count=3", "--retries=2", "sh", "-c", script)
    assert result.returncode == 0
    assert len(re.findall("1$", result.stdout, re.MULTILINE)) == 3
    assert re.findall(r"Task (\d).* whole gang starts again", result.stderr) == ["1"]
    assert terminal.run("run", "--gang", "--count=2", "--retries=1", "sh", "-c", "exit 3").returncode == 3
