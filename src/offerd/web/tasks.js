// Tasks: the list, and one task.

import { killTask } from "./actions.js";
import { connection, get } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, duration, moment, number, words } from "./format.js";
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
  filters,
  finder,
  frameworkLink,
  heading,
  isFiltered,
  labels,
  link,
  list,
  muted,
  panel,
  picked,
  problem,
  roleLink,
  suggestion,
  table,
  titled,
} from "./widgets.js";

const STATES = [
  ["", "All"],
  ...titled("active", "ended", "staging", "running", "finished", "failed", "killed", "lost", "unreachable"),
];
const FILTERS = ["framework", "agent", "role"];

const health = ({ healthy }) => healthy !== null && badge(healthy ? "healthy" : "unhealthy");
const inTrouble = (row) => row.healthy === false || /FAILED|ERROR|KILLED|LOST|DROPPED|GONE/.test(row.state);

/** A task that has failed opens with its stderr. */
export const taskLink = ({ id, name, state, framework_id: framework }) =>
  link("task", { framework, id, file: state === "TASK_FAILED" && "stderr" }, name || id);

/** A task's job or service, or else its framework. */
export function ownerLink(task) {
  if (task.job) return link("job", { id: task.job }, `${task.name} (job ${task.job})`);
  return task.service ? link("service", { id: task.service }, `${task.service} (service)`) : frameworkLink(task);
}

export function tasks(scope) {
  const tools = [...controls(scope), filters(scope, ...FILTERS)];
  return [
    heading("Tasks"),
    card(
      "",
      tools,
      taskList(scope, () => picked(...FILTERS), 50),
    ),
  ];
}

/** The tasks of one framework or agent. */
export function taskCard(scope, owner) {
  return card(
    "Tasks",
    controls(scope),
    taskList(scope, () => owner, 15, owner),
  );
}

function controls(scope) {
  return [finder(scope, "Search name or ID"), choice(scope, "State", "state", STATES)];
}

function taskList(scope, fields, size, owner = {}) {
  // The tasks of a job share its name, so each shows its ID too.
  const named = (row) => h("span.stack", taskLink(row), row.name !== row.id && h("code.muted.wrapped", row.id));
  const state = (row) =>
    h(
      "span.stack",
      h("span.chips", badge(row.state), row.healthy === false && health(row)),
      row.updated && h("span.muted.narrow", ago(row.updated)),
      inTrouble(row) && row.message && h("span.muted.wrapped.clamped", { title: row.message }, row.message),
    );
  const columns = (rows) => [
    ["Task", named],
    ["State", state],
    (!owner.framework || rows.some((row) => row.job || row.service)) && ["Part of", ownerLink, "wide"],
    ["Role", (row) => roleLink(row.role), "wide"],
    !owner.agent && ["Agent", agentLink, "wide"],
    ["CPUs", (row) => number(row.resources.cpus ?? 0), "right.wide"],
    ["Memory", (row) => amount("mem", row.resources.mem), "right.wide"],
    rows.some((row) => row.ports) && ["Ports", (row) => h("span.name", ports(row.ports ?? "")), "wide"],
    ["Started", (row) => ago(row.started), "right.wide"],
    ["Changed", (row) => ago(row.updated), "right.wide"],
  ];
  const asked = () => ({ ...picked("search", "user", "state"), ...fields() });
  const none = () => {
    if (connection.viewer.recovering) return "No task is known yet. Some agents have yet to report.";
    if (isFiltered("search", "user", "state", ...FILTERS)) return "No task matches.";
    if (owner.agent || owner.framework) return "It has no task.";
    return suggestion("No task has been launched.", "offerd run -- echo hello");
  };
  return list(scope, "tasks", { fields: asked, size, none, draw: (rows) => table("Tasks", columns(rows), rows) });
}

/** `[80-80, 8000-8009]` becomes `80, 8000-8009`. */
const ports = (ranges) => ranges.slice(1, -1).replace(/\b(\d+)-\1\b/g, "$1");

export function task(scope, { framework, id }) {
  const draw = (it) => [
    heading(it.name || it.id, badge(it.state), health(it), actions(killTask(it))),
    h(
      "div.columns",
      card(
        "Details",
        null,
        facts({
          ID: h("code", it.id),
          Job: it.job && ownerLink(it),
          Service: it.service && ownerLink(it),
          Framework: frameworkLink(it),
          Agent: agentLink(it),
          Role: roleLink(it.role),
          User: it.user,
          Resources: amounts(it.resources),
          Ports: it.ports && ports(it.ports),
          Image: it.image,
          Executor: it.executor_id,
          Labels: labels(it.labels),
        }),
      ),
      card(
        "Status history",
        null,
        it.statuses.length ? history(it.statuses) : empty("The agent has not reported on it yet."),
      ),
    ),
  ];
  const files = sandbox(scope, { framework, id });
  const show = (it) => ((files.hidden = false), draw(it));
  const fail = (error) => ((files.hidden = error.status === 404), problem(error));
  return [panel(scope, () => get("task", { framework, id }), show, { fail }), files];
}

function history(statuses) {
  const entry = (status, index) => {
    const gap = index > 0 && status.time - statuses[index - 1].time;
    const cause = [status.source && `from the ${words(status.source)}`, status.reason && words(status.reason)].filter(
      Boolean,
    );
    return h(
      "li",
      h(
        "div.request",
        badge(status.state),
        health(status),
        h("span", status.time && moment(status.time)),
        gap >= 1 && muted(`after ${duration(gap)}`),
        muted(cause.join(": ")),
      ),
      status.message && h("p", status.message),
    );
  };
  return h("ol.history", statuses.map(entry));
}
