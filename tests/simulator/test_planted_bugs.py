"""Each test breaks the real code in one small way, and the simulator must say what went wrong."""

import pytest

from offerd.agent import container_resources, recovery, updates
from offerd.agent.host import ProcessSpec
from offerd.agent.protocol import pending_launches, volumes
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.allocator import Allocator
from offerd.master.agents import registration, reregistration
from offerd.master.frameworks import subscription
from offerd.master.operations import pending
from offerd.master.registry.removed_frameworks import RemovedFrameworks
from offerd.master.state.lifecycle import AGENT_TRANSITIONS, AgentChange, AgentState
from offerd.master.state.master import Master
from offerd.simulator import __main__ as command_line
from offerd.simulator.faults.run import run_seed
from offerd.simulator.network import VirtualStream
from offerd.simulator.store import VirtualStore
from offerd.store.group_commit import GroupCommit
from offerd.wire.proto import internal_pb2 as internal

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
    monkeypatch.setattr(pending, "store_unconfirmed", lambda master, agent: None)
    seed_that_says("an acknowledged reservation or volume was lost")


def test_a_master_that_lets_a_gone_agent_back_in(monkeypatch):
    monkeypatch.setattr(registration, "_ban", lambda master, report: None)
    monkeypatch.setitem(AGENT_TRANSITIONS, (AgentState.GONE, AgentChange.REPORT_RECEIVED), AgentState.ADMITTING)
    seed_that_says("an agent marked gone has returned")


def test_a_master_that_forgets_the_tasks_of_a_returning_agent(monkeypatch):
    monkeypatch.setattr(reregistration, "_add_tasks", lambda master, agent, report: [])
    seed_that_says("a resource is in two places")


def test_an_agent_that_tells_before_the_write(monkeypatch):
    monkeypatch.setattr(Agent, "when_durable", lambda agent, effect, *arguments: effect(*arguments))
    seed_that_says("an update was sent before it was stored")


def test_an_agent_that_starts_again_what_a_reboot_ended(monkeypatch):
    take_up = recovery.on_all_processes

    def relaunch(agent, processes, *more):
        if processes:
            return take_up(agent, processes, *more)
        for executor in agent.executors.values():
            for task_id in executor.tasks if executor.is_command else ():
                agent.launch(executor, ProcessSpec("sh", [task_id], {}, 1))
        return None

    monkeypatch.setattr(recovery, "on_all_processes", relaunch)
    seed_that_says("a task was launched twice")


def test_an_agent_that_sends_its_newest_update_first(monkeypatch):
    def forward(agent, task):
        newest = internal.StatusUpdate.FromString(list(task.pending.values())[-1].update)
        agent.send(internal.StatusUpdateMessage(update=newest))
        return True

    monkeypatch.setattr(updates, "_forward", forward)
    seed_that_says("an update overtook an earlier one")


def test_an_agent_that_loses_its_updates_in_a_restart(monkeypatch):
    load = checkpoints.load_work

    def load_without_updates(agent):
        load(agent)
        for task in [task for task in agent.tasks() if task.ended]:
            updates.abandon(agent, task)

    monkeypatch.setattr(checkpoints, "load_work", load_without_updates)
    seed_that_says("have not arrived")


def test_a_store_that_takes_a_failed_write_for_done(monkeypatch):
    monkeypatch.setattr(GroupCommit, "_committed", lambda store, error: store._call_back())
    seed_that_says("before it was stored", "was lost")


def test_an_agent_that_does_not_wait_for_dying_processes(monkeypatch):
    monkeypatch.setattr(pending_launches, "admits", lambda agent, resources: True)
    seed_that_says("was taken from a process that is dying")


def test_an_agent_that_takes_an_executors_word_for_a_tasks_end(monkeypatch):
    monkeypatch.setattr(container_resources, "on_task_ended", lambda agent, executor, task: None)
    seed_that_says("was taken from a process that is dying")


def test_an_agent_that_destroys_a_volume_at_once(monkeypatch):
    monkeypatch.setattr(volumes, "change", lambda agent, **change: agent.host.change_volumes(**change))
    seed_that_says("a volume was destroyed under a process")


def test_an_agent_that_leaves_a_destroyed_volumes_files(monkeypatch):
    monkeypatch.setattr(volumes, "_destroy", lambda agent, volume: agent.volumes_to_remove.pop(volume))
    seed_that_says("still has the directories of the destroyed volumes")


def test_a_master_that_keeps_a_recovered_framework_for_ever(monkeypatch):
    expire_in = subscription.expire_in

    def unless_recovered(master, framework, *more):
        if not framework.recovered:
            expire_in(master, framework, *more)

    monkeypatch.setattr(subscription, "expire_in", unless_recovered)
    seed_that_says("which have no scheduler")


def test_a_master_that_knows_removed_frameworks_only_from_its_history(monkeypatch):
    monkeypatch.setattr(Master, "is_removed", lambda master, framework_id: framework_id in master.completed_frameworks)
    seed_that_says("a removed framework has come back")


def test_a_master_that_forgets_removals_in_a_failover(monkeypatch):
    start = RemovedFrameworks.__init__

    def start_afresh(removed, table, master_id):
        for key in list(table):
            table.discard(key)
        start(removed, table, master_id)

    monkeypatch.setattr(RemovedFrameworks, "__init__", start_afresh)
    seed_that_says("a removed framework has come back")


def test_a_master_that_keeps_the_offers_of_a_framework_that_has_left(monkeypatch):
    def only_deactivate(allocator, account):
        account.active = False
        return iter(())

    monkeypatch.setattr(Allocator, "deactivate_framework_in_steps", only_deactivate)
    monkeypatch.setattr(Allocator, "remove_framework", lambda allocator, account: None)
    seed_that_says("an offer of")


def test_a_master_that_leaves_a_removed_frameworks_stream_open(monkeypatch):
    monkeypatch.setattr(VirtualStream, "close", lambda stream: None)
    seed_that_says("a connection from master to")


def test_a_failure_prints_its_seed_and_its_trace(monkeypatch, capsys):
    monkeypatch.setattr(pending, "store_unconfirmed", lambda master, agent: None)
    seed = seed_that_says("was lost")
    monkeypatch.setattr("sys.argv", ["simulator", "--first", str(seed), "--seeds", "1"])
    assert command_line.main()
    verdict, *trace, _, replay, summary = capsys.readouterr().out.splitlines()
    assert replay.endswith(f"--trace {seed}")
    assert summary.startswith("0 of 1 seeds passed")
    assert verdict.startswith(f"Seed {seed}: an acknowledged reservation or volume was lost")
    assert "operator  is told that this is done" in trace[-1]
