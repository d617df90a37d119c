// Tasks: the list, and one task.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, duration, moment, number, words } from "./format.js";
import { sandbox } from "./sandbox.js";
import {
  agentLink,
  ago,
  badge,
  card,
  choice,
  empty,
  facts,
  filters,
  frameworkLink,
  heading,
  labels,
  link,
  list,
  muted,
  panel,
  picked,
  roleLink,
  searchBox,
  table,
  titled,
} from "./widgets.js";

const STATES = [
  ["", "All"],
  ...titled("active", "ended", "staging", "running", "finished", "failed", "killed", "lost", "unreachable"),
];
const FILTERS = ["framework", "agent", "role"];

const health = ({ healthy }) => healthy !== null && badge(healthy ? "healthy" : "unhealthy");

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
  return [searchBox(scope, "Search name or ID"), choice(scope, "State", "state", STATES)];
}

function taskList(scope, fields, size, owner = {}) {
  const columns = [
    ["Task", (row) => link("task", { framework: row.framework_id, id: row.id }, row.name || row.id)],
    ["State", (row) => h("span.chips", { title: row.message }, badge(row.state), row.healthy === false && health(row))],
    ["ID", (row) => h("code.name.muted", { title: row.id }, row.id), "wide"],
    !owner.framework && ["Framework", frameworkLink],
    ["Role", (row) => roleLink(row.role), "wide"],
    !owner.agent && ["Agent", agentLink, "wide"],
    ["CPUs", (row) => number(row.resources.cpus ?? 0), "right.wide"],
    ["Memory", (row) => amount("mem", row.resources.mem), "right.wide"],
    ["Started", (row) => ago(row.started), "right"],
    ["Changed", (row) => ago(row.updated), "right.wide"],
  ];
  const asked = () => ({ ...picked("search", "state"), ...fields() });
  const none = () =>
    Object.values(asked()).some(Boolean) ? "No task matches." : "No task has been launched. Try offerd run.";
  return list(scope, "tasks", { fields: asked, size, none, draw: (rows) => table("Tasks", columns, rows) });
}

export function task(scope, { framework, id }) {
  const draw = (it) => [
    heading(it.name || it.id, badge(it.state), health(it)),
    h(
      "div.columns",
      card(
        "Details",
        null,
        facts({
          ID: h("code", it.id),
          Framework: frameworkLink(it),
          Agent: agentLink(it),
          Role: roleLink(it.role),
          User: it.user,
          Resources: amounts(it.resources),
          Ports: it.ports,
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
  return [panel(scope, () => get("task", { framework, id }), draw), sandbox(scope, { framework, id })];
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
