from random import Random

from offerd.simulator.clock import Process, Timeline
from offerd.simulator.network import Delays, Network, Pipe
from offerd.simulator.store import Disk, VirtualStore


def test_a_dead_process_has_no_timers():
    timeline, rung = Timeline(), []
    process = Process(timeline)
    for seconds in (3, 1, 2):
        process.call_later(seconds, rung.append, seconds)
    process.call_later(1.5, rung.append, "cancelled").cancel()
    timeline.after(2.5, process.die)
    timeline.advance(10)
    assert rung == [1, 2]


def test_a_crash_may_fall_on_either_side_of_a_commit():
    def outcome(effects):
        timeline, disk, told = Timeline(), Disk(), []
        process = Process(timeline)
        process.effects_left = effects
        store = VirtualStore(disk, process)
        store.put("table", b"key", b"value")
        store.when_durable(lambda: told.append(True))
        timeline.advance(1)
        return bool(disk.tables["table"]), bool(told)

    assert [outcome(effects) for effects in range(3)] == [(False, False), (True, False), (True, True)]


def test_a_cut_pipe_delivers_a_prefix_and_may_be_overtaken():
    arrivals = set()
    for seed in range(200):
        network, got = Network(timeline := Timeline(), Random(seed)), []
        network.latency = network.disconnect_delay = Delays(usual=1)
        ends = Process(timeline, "a"), Process(timeline, "b")
        old = Pipe(network, *ends)
        old.send(got.append, "1")
        old.send(got.append, "2")
        old.cut()
        Pipe(network, *ends).send(got.append, "n")
        timeline.advance(10)
        arrivals.add("".join(got))
    assert arrivals == {"n", "1n", "n1", "12n", "1n2", "n12"}


def test_a_partition_holds_messages_back():
    network, got = Network(timeline := Timeline(), Random(0)), []
    network.block("a", "b", 5)
    Pipe(network, Process(timeline, "a"), Process(timeline, "b")).send(lambda: got.append(timeline.now))
    timeline.advance(10)
    assert got == [5]
