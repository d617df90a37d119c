import json
from types import SimpleNamespace

from offerd.master.views.paged.timeline import SAMPLE_SECONDS, SAMPLES_KEPT, Timeline

DAY = 86_400


def test_an_hour_is_kept_in_full_and_a_day_as_means():
    """The cluster's use swings between 1 and 3 CPUs from one sample to the next."""
    now, timers = [0], []

    def totals():
        return SimpleNamespace(total={"cpus": 4000}, offered={}, used={"cpus": 3000 if now[0] % 10 else 1000})

    clock = SimpleNamespace(time=lambda: now[0], call_later=lambda *timer: timers.append(timer))
    history = Timeline(SimpleNamespace(clock=clock, allocator=SimpleNamespace(totals=totals), frameworks={}))
    while now[0] < 2 * DAY:
        delay, ring = timers.pop()
        now[0] += delay
        ring()

    def past(seconds):
        return json.loads(b"".join(history.since(seconds)))["samples"][:-1]

    assert [it["time"] for it in past(10)] == [now[0] - 2 * SAMPLE_SECONDS, now[0] - SAMPLE_SECONDS, now[0]]
    assert {it["resources"]["cpus"][0] for it in past(3600)} == {1, 3}
    assert len(past(3600)) == len(past(7 * DAY)) == SAMPLES_KEPT
    assert {tuple(it["resources"]["cpus"]) for it in past(DAY)} == {(2, 0, 4)}
    assert now[0] - DAY <= past(7 * DAY)[0]["time"] <= now[0] - DAY + 120
