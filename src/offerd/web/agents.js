// Agents: those that are lost, the map and the list, and one agent.

import { drainAgent, markGone, reactivateAgent } from "./actions.js";
import { agentMap, holdTable } from "./agent-map.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, counted, duration, moment, number } from "./format.js";
import { offerList } from "./frameworks.js";
import { here } from "./route.js";
import { ownerLink, taskCard, taskLink } from "./tasks.js";
import { addWork } from "./waiting.js";
import {
  actions,
  ago,
  badge,
  card,
  chips,
  choice,
  empty,
  facts,
  finder,
  frameworkLink,
  heading,
  isFiltered,
  labels,
  link,
  list,
  meter,
  meters,
  muted,
  panel,
  picked,
  roleLink,
  suggestion,
  table,
  titled,
} from "./widgets.js";

const STATES = [
  ["", "All"],
  ...titled("active", "deactivated", "draining", "drained", "disconnected", "recovering", "unreachable"),
  ...titled("gone", "removed"),
];
const ORDERS = [
  ["", "Hostname"],
  ["state", "State"],
  ["cpus", "CPUs used"],
  ["mem", "Memory used"],
  ["tasks", "Tasks"],
];
const [DAY, EVER] = [86400, 10 ** 10];
const MAX_NAMED = 3;

const agentName = (row) => link("agent", { id: row.id }, row.hostname || row.id);
const attributes = (agent) => chips(Object.entries(agent.attributes).map((pair) => pair.join(":")));
const blocker = (it) =>
  h(
    "span.chips",
    it.framework_id ? [frameworkLink(it), badge(it.state)] : "Others",
    it.notice_ends
      ? muted(`${number(it.running)} to move by ${moment(it.notice_ends)}`)
      : muted(`${number(it.running)} running, ${number(it.unacknowledged)} unacknowledged`),
  );
const none = () =>
  isFiltered("search", "user", "state")
    ? "No agent matches."
    : suggestion("No agent has joined.", `offerd agent --master ${location.host} --work_dir /var/lib/offerd`);
/** An agent that has left is listed for a day, but a search finds it for as long as the master knows it. */
const asked = (...names) => ({
  ...picked("search", "user", ...names),
  left_within: isFiltered("search", "state") ? EVER : DAY,
});

/** The agents that are lost, in a card that is not there while there are none. */
export function lostAgents(scope, size) {
  const ran = ({ loss: { task_count: count, tasks } }) => {
    const works = [...new Map(tasks.map((task) => [task.job ?? task.service ?? task.name, task])).values()];
    const named = works
      .slice(0, MAX_NAMED)
      .map((task) => (task.job || task.service ? ownerLink(task) : taskLink(task)));
    return h(
      "span.links",
      count === null ? muted("Not known") : counted(count, "task"),
      named,
      works.length > MAX_NAMED && "…",
    );
  };
  const columns = [
    ["Agent", (row) => h("span.stack", agentName(row), attributes(row))],
    ["State", (row) => h("span.stack", badge(row.state), h("span.muted.narrow", ago(row.loss?.time)))],
    ["Lost", (row) => ago(row.loss?.time), "wide"],
    ["Cause", (row) => h("div.wrapped", row.loss?.cause), "wide"],
    ["Ran there", (row) => row.loss && ran(row), "compact"],
  ];
  const fields = () => ({ ...asked(), state: "disconnected,unreachable,gone,removed", sort: "state" });
  const load = async (query) => {
    const answer = await get("agents", query);
    box.hidden = !answer.total || Boolean(here().fields.state);
    return answer;
  };
  const draw = (rows) => table("Lost agents", columns, rows);
  const box = card("Lost agents", null, list(scope, "agents", { fields, load, draw, size, key: "lost", none: "" }));
  return Object.assign(box, { hidden: true });
}

export function agents(scope) {
  const draw = (rows) => {
    const has = (name) => rows.some((row) => row.total[name]);
    const columns = [
      ["Agent", agentName],
      ["State", (row) => badge(row.state)],
      ["CPUs", (row) => meter("cpus", row), "compact"],
      ["Memory", (row) => meter("mem", row), "wide"],
      has("gpus") && ["GPUs", (row) => meter("gpus", row), "wide"],
      has("disk") && ["Disk", (row) => meter("disk", row), "wide"],
      ["Tasks", (row) => (row.registered ? number(row.tasks) : muted("–")), "right.wide"],
      ["Attributes", attributes, "wide"],
      ["Version", (row) => row.offerd_version ?? muted("–"), "wide"],
      ["Joined", (row) => ago(row.registered), "right.wide"],
    ];
    return table("Agents", columns, rows);
  };
  return [
    heading(
      "Agents",
      h("div.tools", finder(scope, "Search name, ID or rack:r1"), choice(scope, "State", "state", STATES)),
    ),
    lostAgents(scope, 5),
    agentMap(scope, none),
    card(
      "List",
      choice(scope, "Sort by", "sort", ORDERS),
      list(scope, "agents", { fields: () => asked("state", "sort"), draw, none }),
    ),
  ];
}

export function agent(scope, { id }) {
  const draw = (it) => [
    heading(it.hostname || it.id, badge(it.state), actions(drainAgent(it), reactivateAgent(it), markGone(it))),
    card(
      "",
      null,
      meters(it),
      facts({
        ID: h("code", it.id),
        Lost: it.loss && [moment(it.loss.time), ", ", ago(it.loss.time)],
        Cause: it.loss?.cause,
        Address: it.url,
        Version: it.offerd_version,
        Joined: it.registered && moment(it.registered),
        Region: it.region,
        Zone: it.zone,
        Ports: it.ports,
        Attributes: Object.keys(it.attributes).length && attributes(it),
        "Drain waits for": it.waiting_for.length && h("span.chips", it.waiting_for.map(blocker)),
        Maintenance:
          it.maintenance &&
          `From ${moment(it.maintenance.start)}${it.maintenance.seconds ? `, for ${duration(it.maintenance.seconds)}` : ""}`,
      }),
    ),
    it.loss && card("What ran there when it was lost", null, lostTasks(it.loss)),
    it.holds.length > 0 && card("Holds", null, holdTable(it.holds)),
    holdings(it),
  ];
  const load = async () => {
    const answer = await get("agent", { id, left_within: EVER });
    await addWork(answer.holds);
    return answer;
  };
  return [
    panel(scope, load, draw),
    taskCard(scope, { agent: id }),
    card(
      "Offers",
      null,
      offerList(scope, () => ({ agent: id }), 10),
    ),
  ];
}

function lostTasks({ task_count: count, tasks }) {
  if (count === null) return empty("That is not known. The agent had not reported to the master that missed it.");
  if (!count) return empty("Nothing.");
  const columns = [
    ["Task", (task) => h("span.stack", taskLink(task), h("code.muted.wrapped", task.id))],
    ["Part of", ownerLink],
  ];
  return [
    tasks.length > 0 && table("Lost tasks", columns, tasks),
    tasks.length < count && h("p.footnote", `Not named here: ${counted(count - tasks.length, "task")}.`),
  ];
}

/** What roles use and have reserved on an agent, and its volumes. */
function holdings({ used_by_role: used, reservations, volumes }) {
  const part = (title, rows, ...columns) => rows.length > 0 && card(title, null, table(title, columns, rows));
  const role = ["Role", (row) => roleLink(row.role)];
  const resources = ["Resources", (row) => h("div.wrapped", amounts(row.resources))];
  const labelled = ["Labels", (row) => labels(row.labels)];
  const unused = () => h("span.badge.warn", "unused");
  return [
    part(
      "Use by role",
      Object.entries(used).map(([name, it]) => ({ role: name, resources: it })),
      role,
      resources,
    ),
    part(
      "Reservations",
      reservations,
      role,
      ["Kind", (row) => (row.dynamic ? "dynamic" : "static"), "wide"],
      ["Principal", (row) => h("span.name", row.principal), "wide"],
      resources,
      ["In use", (row) => (Object.keys(row.used).length ? h("div.wrapped", amounts(row.used)) : unused())],
      labelled,
    ),
    part(
      "Volumes",
      volumes,
      ["ID", (row) => h("code.wrapped", row.id)],
      role,
      ["Size", (row) => amount("disk", row.size)],
      ["Path", (row) => h("code.wrapped", row.path), "wide"],
      ["In use", (row) => (row.in_use ? "yes" : unused())],
      labelled,
    ),
  ];
}
