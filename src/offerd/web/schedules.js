// Schedules, which are the jobs that files define: the list, and one with its runs.

import { pauseSchedule, triggerSchedule } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { detail, namedList, settingsCard, unavailable, userLink } from "./job-parts.js";
import { jobTable } from "./jobs.js";
import { href } from "./route.js";
import {
  actions,
  ago,
  badge,
  card,
  empty,
  facts,
  finder,
  heading,
  link,
  muted,
  panel,
  roleLink,
  table,
} from "./widgets.js";

const NONE = ["No job is scheduled. Give one a schedule in a file, and run ", h("code", "offerd apply FILE"), "."];

function when({ schedule, timezone, after }) {
  if (schedule) return [h("code", schedule), muted(` ${timezone}`)];
  return after.length
    ? ["after", after.map((id, index) => [index ? ", " : " ", link("schedule", { id }, id)])]
    : "once";
}

export function schedules(scope) {
  const lastRun = ({ runs: [run] }) =>
    run
      ? h(
          "a",
          { href: href("job", { id: run.id }) },
          badge(run.state),
          h("span.wide", " ", ago(run.due ?? run.submitted)),
        )
      : muted("–");
  const columns = [
    [
      "Schedule",
      (it) => [link("schedule", { id: it.name }, it.name), it.runs[0]?.reason && detail(it.runs[0].reason)],
      "wraps",
    ],
    ["Runs", when, "wide"],
    ["Last run", lastRun],
    ["Next run", (it) => (it.paused ? badge("paused") : ago(it.next_runs[0]))],
    ["User", (it) => userLink("schedules", it.user), "wide"],
    ["Role", (it) => roleLink(it.role), "wide"],
  ];
  const isUrgent = ({ runs }) => ["failed", "missed"].includes(runs[0]?.state);
  const draw = (rows) => table("Schedules", columns, rows);
  return [
    heading("Schedules"),
    card("", finder(scope, "Search name, user or role"), namedList(scope, "schedules", { isUrgent, draw, none: NONE })),
  ];
}

export function schedule(scope, { id }) {
  const time = ["Due", (it) => moment(it.due ?? it.submitted), "right.wide"];
  const draw = (it) => [
    heading(it.name, it.paused && badge("paused"), actions(triggerSchedule(it), pauseSchedule(it))),
    h(
      "div.columns",
      card("Details", null, facts({ Runs: when(it), User: userLink("schedules", it.user), Role: roleLink(it.role) })),
      card("Next runs", muted("In your time zone"), nextRuns(it)),
    ),
    card("Past runs", null, it.runs.length ? jobTable("Past runs", it.runs, { time }) : empty("It has not run yet.")),
    settingsCard(it.settings),
  ];
  return panel(scope, () => get("jobs/schedule", { name: id }), draw, { title: id, fail: unavailable });
}

function nextRuns({ next_runs: times, paused, after }) {
  if (times.length)
    return h(
      "ol.next-runs",
      times.map((it) => h("li", moment(it), muted(ago(it)))),
    );
  if (paused) return empty("It is paused, and only runs when it is triggered.");
  return empty(
    after.length ? "It runs once the jobs before it have succeeded." : "It only runs again when it is triggered.",
  );
}
