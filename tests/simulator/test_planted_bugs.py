"""Each test breaks the real code in one small way, and the simulator must say what went wrong."""

import pytest

from offerd.agent import checkpoints, lifecycle, runs, updates
from offerd.agent.ports import Command
from offerd.agent.state import Agent
from offerd.master import admission, adoption, pledges
from offerd.simulator import __main__ as command_line
from offerd.simulator.faults.run import run_seed
from offerd.simulator.store import VirtualStore
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

MOST_SEEDS = 400


def seed_that_says(*findings):
    for seed in range(MOST_SEEDS):
        failure = run_seed(seed).failure
        if any(finding in failure for finding in findings):
            return seed
    pytest.fail(f"None of {MOST_SEEDS} seeds found that {findings[0]}")


def test_a_master_that_acknowledges_before_the_write(monkeypatch):
    wait = VirtualStore.when_durable

    def hasty(store, callback):
        is_answer = getattr(callback, "__name__", "") == "answer"
        return callback() if is_answer else wait(store, callback)

    monkeypatch.setattr(VirtualStore, "when_durable", hasty)
    seed_that_says("an acknowledged weight was lost", "an acknowledged quota was lost")


def test_a_master_that_leaves_a_reservation_to_the_agent(monkeypatch):
    monkeypatch.setattr(pledges, "pledge", lambda master, agent: None)
    seed_that_says("an acknowledged reservation or volume was lost")


def test_a_master_that_lets_a_gone_agent_back_in(monkeypatch):
    monkeypatch.setattr(admission, "_ban", lambda master, report: None)
    seed_that_says("an agent marked gone has returned")


def test_a_master_that_forgets_the_tasks_of_a_returning_agent(monkeypatch):
    monkeypatch.setattr(adoption, "_adopt_tasks", lambda master, agent, report: [])
    seed_that_says("a resource is in two places")


def test_an_agent_that_tells_before_the_write(monkeypatch):
    monkeypatch.setattr(Agent, "then", lambda agent, effect, *arguments: effect(*arguments))
    seed_that_says("an update was sent before it was stored")


def test_an_agent_that_starts_again_what_a_reboot_ended(monkeypatch):
    take_up = lifecycle.on_all_processes

    def relaunch(agent, processes, *more):
        if processes:
            return take_up(agent, processes, *more)
        for executor in agent.runs.values():
            for task_id in executor.tasks if executor.is_command else ():
                runs.start(agent, executor, Command("sh", [task_id], {}, 1))
        return None

    monkeypatch.setattr(lifecycle, "on_all_processes", relaunch)
    seed_that_says("a task was launched twice")


def test_an_agent_that_sends_its_newest_update_first(monkeypatch):
    def forward(agent, task):
        newest = internal.StatusUpdate.FromString(list(task.pending.values())[-1].update)
        agent.send(internal.StatusUpdateMessage(update=newest))

    monkeypatch.setattr(updates, "_forward", forward)
    seed_that_says("an update overtook an earlier one")


def test_an_agent_that_loses_its_updates_in_a_restart(monkeypatch):
    load = checkpoints.load_work

    def load_without_updates(agent):
        load(agent)
        for task in agent.tasks():
            if task.state == pb.TASK_RUNNING:
                task.pending.clear()

    monkeypatch.setattr(checkpoints, "load_work", load_without_updates)
    seed_that_says("have not arrived")


def test_a_failure_prints_its_seed_and_its_trace(monkeypatch, capsys):
    monkeypatch.setattr(pledges, "pledge", lambda master, agent: None)
    seed = seed_that_says("was lost")
    monkeypatch.setattr("sys.argv", ["simulator", "--first", str(seed), "--seeds", "1"])
    assert command_line.main()
    verdict, *trace, _, replay, summary = capsys.readouterr().out.splitlines()
    assert replay.endswith(f"--trace {seed}")
    assert summary.startswith("0 of 1 seeds passed")
    assert verdict.startswith(f"Seed {seed}: an acknowledged reservation or volume was lost")
    assert "operator  is told that this is done" in trace[-1]
