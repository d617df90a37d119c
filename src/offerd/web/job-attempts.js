// The attempts of a job's tasks or a service's instances: lists of them, and one with its log.

import { killTask } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, moment, number } from "./format.js";
import { detail, lasted, unavailable } from "./job-parts.js";
import { FIRST_PAGES, change, changed, here, href } from "./route.js";
import { sandbox } from "./sandbox.js";
import {
  actions,
  agentLink,
  ago,
  badge,
  card,
  choice,
  empty,
  facts,
  heading,
  link,
  muted,
  panel,
  table,
  titled,
} from "./widgets.js";

const PAGE = 15;
const FAILURES_PAGE = 5;
const STATES = [
  ["", "All"],
  ...titled("running", "starting", "succeeded", "failed", "stopped", "preempted", "drained", "lost"),
];

/** `work` is `{job: ID}` or `{service: NAME}`. The address holds all that finds the logs, which outlast the master's record. */
function attemptLink(work, it, text, file) {
  const fields = {
    id: it.task_id,
    framework: it.framework_id,
    agent: it.agent_id,
    ...work,
    index: String(it.index),
    file,
  };
  return h("a", { href: href("attempt", fields) }, text);
}

export const logLinks = (work, it) =>
  h("span.logs", attemptLink(work, it, "stdout"), attemptLink(work, it, "stderr", "stderr"));

function attemptTable(label, work, attempts) {
  const outcome = (it) => [badge(it.state), it.cause && it.state !== "succeeded" && detail(it.cause)];
  const columns = [
    [work.job ? "Task" : "Instance", (it) => [number(it.index), it.number > 1 && muted(` attempt ${it.number}`)]],
    work.service && ["Version", (it) => it.version, "wide"],
    ["State", outcome, "wraps"],
    ["Agent", agentLink, "wide"],
    ["Started", (it) => ago(it.started ?? it.launched), "right.wide"],
    ["Time", lasted, "right.wide"],
    ["Exit code", (it) => it.exit_code, "right.wide"],
    ["Peak memory", (it) => it.peak_memory && amount("mem", it.peak_memory), "right.wide"],
    ["Logs", (it) => logLinks(work, it), "right"],
  ];
  return table(
    label,
    columns,
    attempts.map((it) => ({ ...it, id: it.task_id })),
  );
}

/** `key` is the field of the address that has the position of the page. */
function pager(key, next) {
  const step = (text, to) => h("a.button", { href: changed({ [key]: to }) }, text);
  const steps = [here().fields[key] && step("Latest", ""), next && step("Earlier", next)].filter(Boolean);
  return steps.length > 0 && h("div.pager", h("span"), steps);
}

/** A card that is only there if an attempt has failed. */
export function failuresCard(scope, work) {
  const load = () =>
    get("jobs/attempts", { ...work, state: "failed", limit: FAILURES_PAGE, before: here().fields.failures });
  const draw = ({ items, next }) => {
    box.hidden = !items.length && !here().fields.failures;
    return [attemptTable("Failed attempts", work, items), pager("failures", next)];
  };
  const box = card("Failed attempts", null, panel(scope, load, draw, { fail: () => void (box.hidden = true) }));
  box.hidden = true;
  return box;
}

export function attemptsCard(scope, work) {
  const label = work.job ? "Task index" : "Instance index";
  const index = h("input.index", { type: "search", inputmode: "numeric", placeholder: "Index", "aria-label": label });
  index.value = here().fields.index ?? "";
  index.oninput = () => change({ index: index.value.replace(/\D/g, "").slice(0, 9), ...FIRST_PAGES });
  const load = () => {
    const { index, state, page: before } = here().fields;
    const live = work.job || index || state ? PAGE : 0; // A service's view has its own list of instances.
    return get("jobs/attempts", { ...work, index, state, before, limit: PAGE, most_live: String(live) });
  };
  const draw = ({ items, next }) => {
    const { index, state, page } = here().fields;
    box.hidden = false;
    return [
      items.length
        ? attemptTable("Attempts", work, items)
        : empty(
            index || state || page
              ? "No attempt matches."
              : work.job
                ? "No task has started."
                : "No instance has ended.",
          ),
      items.filter((it) => !it.ended).length === PAGE &&
        empty(`Of those that run, ${PAGE} are listed. Give an index to find another.`),
      pager("page", next),
    ];
  };
  const box = card(
    work.job ? "Attempts" : "History",
    [index, choice(scope, "State", "state", STATES)],
    panel(scope, load, draw, { fail: () => void (box.hidden = true) }),
  );
  return box;
}

export function attempt(scope, { id, framework, agent, job, service, index }) {
  const work = job ? { job } : { service };
  const title = `${job ? "Task" : "Instance"} ${index}`;
  const owner = job ? link("job", { id: job }, `job #${job}`) : link("service", { id: service }, service);
  const draw = ({ items }) => {
    const it = items.find((other) => other.task_id === id);
    if (!it) return heading(title, muted("of ", owner));
    const all = items.toSorted((one, other) => one.launched - other.launched).slice(-10);
    return [
      heading(title, badge(it.state), muted("of ", owner), actions(!it.ended && killTask({ ...it, id }))),
      it.cause && it.state !== "succeeded" && h(`p.callout.${it.state === "failed" ? "bad" : "plain"}`, it.cause),
      card(
        "",
        null,
        facts({
          Attempt: h(
            "span.links",
            all.map((other) =>
              other === it
                ? h("strong", it.number)
                : attemptLink(work, other, `${other.number} (${other.state})`, here().fields.file),
            ),
          ),
          Agent: agentLink(it),
          Started: moment(it.started ?? it.launched),
          [it.ended ? "Took" : "Running for"]: lasted(it),
          "Exit code": it.exit_code !== null && String(it.exit_code),
          "Peak memory": it.peak_memory && amount("mem", it.peak_memory),
          "Task ID": it.ended ? h("code", id) : link("task", { framework, id }, id),
        }),
      ),
    ];
  };
  return [
    panel(scope, () => get("jobs/attempts", { ...work, index }), draw, { title, fail: unavailable }),
    sandbox(scope, { id, framework, agent }),
  ];
}
