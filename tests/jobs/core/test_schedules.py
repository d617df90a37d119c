from datetime import UTC, datetime, timedelta
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest

from offerd.client.jobs.timetable import Timetable
from offerd.model.errors import ConflictError, InvalidError
from offerd.simulator.clock import EPOCH

EACH_MINUTE = {"schedule": "* * * * *"}
DAY = 86400
CHANGES = [
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    ("America/New_York", "2027-03-14"),
    ("America/New_York", "2027-11-07"),
    ("Australia/Lord_Howe", "2027-04-03"),  # By half an hour.
    ("Australia/Lord_Howe", "2027-10-02"),
    ("America/Havana", "2027-03-14"),  # At midnight.
    ("America/Havana", "2027-11-07"),
    ("Pacific/Chatham", "2027-04-03"),  # At a quarter to three.
    ("Pacific/Chatham", "2027-09-25"),
]
# With the hours and the minutes that each names.
EXPRESSIONS = {
    "30 2 * * *": ({2}, {30}),
    "0 2 * * *": ({2}, {0}),
    "0 0 * * *": ({0}, {0}),
    "15,45 0-3 * * *": ({0, 1, 2, 3}, {15, 45}),
    "0 * * * *": (range(24), {0}),
    "*/15 * * * *": (range(24), {0, 15, 30, 45}),
    "*/30 2 * * *": ({2}, {0, 30}),
}


def by_watching_the_clock(expression, zone, begin, end):
    """The due times by the rule of Debian's cron, from a look at the clock on the wall every quarter of an hour."""
    hours, minutes = EXPRESSIONS[expression]
    step, due = timedelta(minutes=15), []
    is_fixed = not any(it.startswith("*") for it in expression.split()[:2])
    latest = datetime.fromtimestamp(begin, zone).replace(tzinfo=None)
    for time in range(begin + 900, end + 1, 900):
        shown = datetime.fromtimestamp(time, zone).replace(tzinfo=None)
        newly_passed = [shown - step * back for back in range((shown - latest) // step)]
        latest = max(latest, shown)
        if any(it.hour in hours and it.minute in minutes for it in (newly_passed if is_fixed else [shown])):
            due.append(time)
    return due


@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_due_times_across_a_change_of_daylight_saving_time(zone, day):
    begin = int(datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()) - DAY
    end = begin + 3 * DAY
    assert len({datetime.fromtimestamp(it, ZoneInfo(zone)).utcoffset() for it in (begin, end)}) == 2
    for expression in EXPRESSIONS:
        timetable, due = Timetable(expression, zone), by_watching_the_clock(expression, ZoneInfo(zone), begin, end)
        assert list(takewhile(end.__ge__, map(int, timetable.after(begin)))) == due, expression
        for earlier, later in pairwise(due):  # The jobs framework may ask at any moment.
            for time in (earlier, *range(earlier + 450, later, max(900, (later - earlier) // 5)), later - 0.5):
                if begin + DAY <= time < begin + 2 * DAY:
                    assert (timetable.last_until(time), next(timetable.after(time))) == (earlier, later), expression


def story(sim, name="tick"):
    return [(round(it.due - EPOCH), str(it.state)) for it in sim.runs(name)]


def advance_to(sim, time):
    sim.advance(time - sim.now)


def test_each_due_time_has_a_run_that_knows_it(sim):
    sim.define(tick=EACH_MINUTE)
    advance_to(sim, 125)
    assert story(sim) == [(60, "succeeded"), (120, "succeeded")]
    assert [float(it.variables["OFFERD_SCHEDULED_TIME"]) - EPOCH for it in sim.jobs.tasks.values()] == [60, 120]
    assert sim.define(tick=EACH_MINUTE)[0].action == "unchanged"


@pytest.mark.parametrize("effects", range(12))
def test_a_crash_at_any_point_of_the_due_second_neither_loses_nor_repeats_the_run(sim, effects):
    sim.define(tick={"schedule": "@every 10s", "start": datetime.fromtimestamp(EPOCH, UTC)})
    advance_to(sim, 19.999)
    sim.jobs.process.effects_left = effects
    sim.jobs.process.on_death.append(sim.master.process.die)
    advance_to(sim, 29)
    assert story(sim) == [(10, "succeeded"), (20, "succeeded")]
    assert sum(it.started for it in sim.jobs.tasks.values()) == 2


@pytest.mark.parametrize("catch_up", [True, False])
def test_a_weeks_outage_is_recorded_and_makes_at_most_one_run(sim, catch_up):
    sim.define(tick={"schedule": "0 * * * *", "catch_up": catch_up}, often=EACH_MINUTE)
    sim.jobs.set_clock(7 * DAY + 630)
    sim.restart()
    sim.advance(5)
    assert story(sim) == [(3600, "missed"), (7 * DAY, "succeeded")][: 1 + catch_up]
    assert sim.runs("tick")[0].reason.startswith(f"{168 - catch_up} runs were due")
    assert story(sim, "often") == [(60, "missed"), (7 * DAY + 600, "succeeded")]
    assert [it.next_runs[0] - EPOCH for it in sim.views.schedules()] == [7 * DAY + 660, 7 * DAY + 3600]


def test_a_clock_that_is_set_back_repeats_nothing_and_one_set_forward_is_followed(sim):
    sim.define(tick=EACH_MINUTE, daily={"schedule": "@daily"})
    advance_to(sim, 70)
    sim.jobs.set_clock(-30)
    advance_to(sim, 155)
    assert story(sim) == [(60, "succeeded"), (120, "succeeded")]
    sim.jobs.set_clock(DAY)
    sim.until(lambda: sim.runs("daily"), 61)


@pytest.mark.parametrize(("overlap", "second"), [(False, "skipped"), (True, "running")])
def test_runs_overlap_only_if_asked_to(sim, overlap, second):
    sim.define(tick=EACH_MINUTE | {"SECONDS": 90, "overlap": overlap})
    advance_to(sim, 125)
    assert story(sim) == [(60, "running"), (120, second)]
    if not overlap:
        with pytest.raises(ConflictError, match="has not ended"):
            sim.core.trigger(sim.caller, "tick")


def test_a_pause_outlasts_a_restart_and_an_update_and_nothing_is_made_up_for(sim):
    sim.define(tick=EACH_MINUTE, load={"after": ["tick"]})
    sim.core.set_paused(sim.caller, "tick", True)
    sim.restart()
    sim.define(tick=EACH_MINUTE | {"retries": 1})
    advance_to(sim, 130)
    assert (sim.runs("tick"), [it.paused for it in sim.views.schedules()]) == ([], [False, True])
    for is_paused in (False, True, False, False):
        sim.core.set_paused(sim.caller, "tick", is_paused)
    advance_to(sim, 190)
    sim.core.set_paused(sim.caller, "load", True)
    advance_to(sim, 250)
    assert (story(sim), story(sim, "load")) == ([(180, "succeeded"), (240, "succeeded")], [(180, "succeeded")])


def test_a_file_pauses_a_job_which_can_still_be_triggered(sim):
    sim.define(tick=EACH_MINUTE | {"paused": True}, once={"paused": True}, load={"after": ["once"]})
    advance_to(sim, 70)
    assert sim.views.jobs(10).total == 0
    sim.core.trigger(sim.caller, "once")
    assert sim.wait("load").state == "succeeded"
    sim.define(tick=EACH_MINUTE)
    advance_to(sim, 130)
    assert story(sim) == [(120, "succeeded")]


def test_a_schedule_ends_after_max_runs(sim):
    sim.define(tick={"schedule": "@every 5s", "max_runs": 3})
    sim.advance(7)
    sim.restart()
    sim.advance(30)
    assert (len(sim.runs("tick")), sim.views.schedules()[0].next_runs) == (3, [])


def test_an_outage_makes_no_run_beyond_max_runs(sim):
    sim.define(tick=EACH_MINUTE | {"max_runs": 2000})
    sim.jobs.set_clock(7 * DAY)
    sim.restart()
    sim.advance(70)
    assert story(sim) == [(60, "missed"), (2000 * 60, "succeeded")]


def test_a_diamond_of_definitions_runs_once_for_each_due_time(sim):
    sim.define(
        tick=EACH_MINUTE,
        left={"after": ["tick"]},
        right={"after": ["tick"], "SECONDS": 5},
        last={"after": ["left", "right"]},
    )
    advance_to(sim, 62)
    sim.restart()
    advance_to(sim, 135)
    assert story(sim, "last") == [(60, "succeeded"), (120, "succeeded")]
    assert all(it.started >= right.ended for it, right in zip(sim.runs("last"), sim.runs("right"), strict=True))


def test_a_slow_dependent_does_not_overlap_itself_or_pile_up(sim):
    sim.define(tick={"schedule": "@every 5s"}, slow={"after": ["tick"], "SECONDS": 18})
    sim.until(lambda: sim.now > 60, always=lambda: sum(it.state == "running" for it in sim.runs("slow")) < 2)
    assert sum(not it.ended for it in sim.runs("slow")) <= 2
    assert sum(it.state == "succeeded" for it in sim.runs("slow")) >= 2


def test_definitions_without_a_schedule_run_once_and_again_when_triggered(sim):
    sim.define(first={"FAILS": 1}, second={"after": ["first"]})
    assert sim.wait("second").state == "skipped"
    sim.define(first={})
    assert sim.wait("second").state == "succeeded"
    sim.core.trigger(sim.caller, "first")
    assert (sim.wait("second").state, len(sim.runs("second"))) == ("succeeded", 3)


def test_definitions_must_depend_on_each_other_soundly(sim):
    sim.define(tick=EACH_MINUTE, second={"after": ["tick"]})
    with pytest.raises(InvalidError, match=r"job\.\w+\.after: .* cycle"):
        sim.define(tick={"after": ["second"]})
    with pytest.raises(InvalidError, match="defines no job"):
        sim.define(third={"after": ["none"]})
    with pytest.raises(ConflictError, match="Remove that one first"):
        sim.core.remove(sim.caller, "tick")
    for name in ("second", "tick"):
        sim.core.remove(sim.caller, name)
    sim.advance(70)
    assert not sim.views.jobs(10).items
