// Jobs: the list, and one job.

import { cancelJob, resubmitFailed } from "./actions.js";
import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { moment, number, sum } from "./format.js";
import { attemptsCard, failuresCard } from "./job-attempts.js";
import {
  callouts,
  cause,
  explainer,
  workLoader,
  jobLink,
  lasted,
  progress,
  settingsCard,
  unavailable,
  userLink,
} from "./job-parts.js";
import { FIRST_PAGES, changed, here, href } from "./route.js";
import {
  actions,
  ago,
  badge,
  card,
  choice,
  facts,
  filters,
  finder,
  heading,
  isFiltered,
  link,
  list,
  muted,
  panel,
  picked,
  roleLink,
  suggestion,
  table,
  tally,
  toneOf,
} from "./widgets.js";

const STATES = ["failed", "running", "waiting", "succeeded", "cancelled", "skipped", "missed"];
const TASK_STATES = ["failed", "succeeded", "running", "waiting"];
const ORDERS = [
  ["failures", "Failures first"],
  ["latest", "Latest first"],
];
const FILTERS = ["search", "user", "state", "after", "needed_by"];
const RELATED_SHOWN = 10;

export function jobs(scope) {
  const states = h("nav.states", { "aria-label": "States" });
  const explain = explainer();
  const load = async (fields) => {
    const answer = await get("jobs", fields);
    patch(states, stateTabs(answer.states));
    return { ...answer, jobs: await explain(answer.items) };
  };
  const none = () =>
    isFiltered(...FILTERS)
      ? "No job matches."
      : suggestion("No job has been submitted.", "offerd submit -- echo hello");
  const fail = (error) => (patch(states), unavailable(error));
  const fields = () => ({ ...picked(...FILTERS), sort: here().fields.sort || "failures" });
  const tools = [
    finder(scope, "Search name, ID or user"),
    choice(scope, "Order", "sort", ORDERS),
    filters(scope, "after", "needed_by"),
  ];
  return [
    heading("Jobs"),
    card("", tools, states, list(scope, "jobs", { load, fields, none, fail, draw: (rows) => jobTable("Jobs", rows) })),
  ];
}

function stateTabs(counts) {
  const chosen = here().fields.state ?? "";
  const tab = (state, count) =>
    h(
      "a",
      {
        href: changed({ state, ...FIRST_PAGES }),
        "aria-current": state === chosen && "true",
        "data-key": state || "all",
      },
      state && h(`i.dot.${toneOf(state)}`),
      `${number(count)} ${state || "in all"}`,
    );
  const [all, shown] = [sum(Object.values(counts)), STATES.filter((it) => counts[it] || it === chosen)];
  return shown.length > 0 && [tab("", all), shown.map((it) => tab(it, counts[it] ?? 0))];
}

/** With `isBrief`, the table has so few columns that a narrow card has room for them. */
export function jobTable(
  label,
  rows,
  { isBrief = false, time = ["Submitted", (it) => ago(it.submitted), "right.wide"] } = {},
) {
  const columns = [
    ["Job", (it) => [jobLink(it), !isBrief && cause(it)], "wraps"],
    ["State", (it) => badge(it.state)],
    ["Tasks", taskMeter],
    !isBrief && ["User", (it) => userLink("jobs", it.user), "wide"],
    !isBrief && ["Role", (it) => roleLink(it.role), "wide"],
    !isBrief && time,
    !isBrief && ["Time", lasted, "right.wide"],
  ];
  return table(label, columns, rows);
}

const taskBar = (job) =>
  progress(
    TASK_STATES.slice(0, -1).map((it) => [it === "running" ? "good.striped" : toneOf(it), job[it]]),
    job.count,
  );

function taskMeter(job) {
  const failed = job.failed > 0 && h("span.failures", `${number(job.failed)} failed`);
  return h(
    "span.meter.tasks",
    h("span", h("span", number(job.succeeded), muted(" / ", number(job.count))), failed),
    taskBar(job),
  );
}

export function job(scope, { id }) {
  const settings = h("div");
  const draw = (it) => {
    patch(settings, settingsCard(it.settings));
    const counts = tally(Object.fromEntries(TASK_STATES.map((state) => [state, it[state]])));
    const rest = it.count - sum(TASK_STATES.map((state) => it[state]));
    return [
      heading(it.name, muted(`#${it.id}`), badge(it.state), actions(cancelJob(it), resubmitFailed(it))),
      callouts(it, it.failed || it.state === "failed" ? "bad" : "plain"),
      card(
        "",
        null,
        h(
          "div.progress",
          h(
            "div.notes",
            h("strong", `${number(it.succeeded + it.failed)} of ${number(it.count)} done`),
            counts,
            rest > 0 && muted(`${number(rest)} stopped or never started`),
          ),
          taskBar(it),
        ),
        facts({
          User: userLink("jobs", it.user),
          Role: roleLink(it.role),
          Schedule: it.schedule && link("schedule", { id: it.schedule }, it.schedule),
          Submitted: moment(it.submitted),
          Waited: (it.started || !it.ended) && lasted({ started: it.submitted, ended: it.started }),
          [it.ended ? "Took" : "Running for"]: it.started && lasted(it),
          Ended: it.ended && moment(it.ended),
          "Exit code": it.ended && it.exit_code !== null && String(it.exit_code),
        }),
      ),
    ];
  };
  const fail = (error) => (patch(settings), unavailable(error));
  return [
    panel(scope, workLoader("job", id), draw, { title: `Job ${id}`, fail }),
    failuresCard(scope, { job: id }),
    dependencies(scope, id),
    attemptsCard(scope, { job: id }),
    settings,
  ];
}

function dependencies(scope, id) {
  const related = async (title, fields) => {
    const { items, total } = await get("jobs", { ...fields, sort: "failures", limit: RELATED_SHOWN });
    const more = total > items.length && h("a", { href: href("jobs", fields) }, `All ${number(total)}`);
    return total > 0 && card(title, more, jobTable(title, items, { isBrief: true }));
  };
  const load = () => Promise.all([related("Comes after", { needed_by: id }), related("Comes before", { after: id })]);
  return h(
    "div.optional",
    panel(scope, load, (cards) => h("div.columns", cards), { seconds: 4, fail: () => null }),
  );
}
