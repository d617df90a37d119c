"""The stages of a supervised process, and their form in the journal."""

import itertools

import pytest

from offerd.runtime.supervisor.processes.process import TRANSITIONS, Stage, Step, SupervisedProcess, restore

ENDING = "EXEC:RUNNING EXIT:LINGERING CLEAR:CLEARING FLUSHED:ENDED"
LIVES = {
    "plain": f"FORK:STARTING {ENDING}",
    "fetching": f"FORK_PROVISIONER:PREPARING PROVISIONED:QUEUED FORK:STARTING {ENDING}",
    "retried": f"FORK:STARTING RETRY:QUEUED FORK:STARTING {ENDING}",
    "image": f"FORK_PROVISIONER:PREPARING FORK:STARTING {ENDING}",
}
ORDINARY = {"BEGIN:QUEUED", *(pair for life in LIVES.values() for pair in life.split())}


@pytest.mark.parametrize("life", LIVES.values(), ids=LIVES)
def test_process_passes_through_its_stages(life):
    process = SupervisedProcess("key")
    for step, stage in (pair.split(":") for pair in life.split()):
        assert process.report()["running"]
        process.advance(Step[step])
        assert process.record()["stage"] == stage
    assert not process.report()["running"]


def test_every_pair_of_stage_and_step():
    for stage, step in itertools.product(Stage, Step):
        process = SupervisedProcess("key", stage=stage)
        if stage is not Stage.ENDED and step in (Step.CLEAR, Step.REBOOT):
            process.advance(step)
            assert process.stage is (Stage.CLEARING if step is Step.CLEAR else Stage.ENDED)
        elif (stage, step) in TRANSITIONS:
            process.advance(step)
            assert stage is not Stage.ENDED
            assert f"{step.name}:{process.stage.name}" in ORDINARY
        else:
            with pytest.raises(KeyError):
                process.advance(step)
            assert process.stage is stage


def test_journal_keeps_the_keys_of_version_2():
    record = {"key": "k", "stage": "RUNNING", "plan": None, "pid": 7, "status": None, "error": "e", "limitation": "mem"}
    record |= {"parent": "p", "marker": "/sandbox", "survives": 9, "notes": {}, "cgroup": "p/k", "logs": None}
    record |= {"leader": 7, "birth": "boot/1", "leader_status": 0, "uses_runc": True, "last_signal": 15}
    record |= {"stop_signal": 3, "peak_memory": 4096, "is_dropped": False, "seconds": 0.5, "pipes": "j"}
    record |= {"ended_by_itself": False}
    process = restore(record)
    assert (process.cgroup, process.uses_runc, process.last_signal) == ("p/k", True, 15)
    assert process.record() == record
