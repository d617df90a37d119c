// Agents: the map and the list, and one agent.

import { agentMap } from "./agent-map.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { amounts, duration, moment, number } from "./format.js";
import { offerList } from "./frameworks.js";
import { here } from "./route.js";
import { taskCard } from "./tasks.js";
import {
  ago,
  badge,
  card,
  chips,
  choice,
  empty,
  facts,
  frameworkLink,
  heading,
  link,
  list,
  meter,
  meters,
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
  ...titled("active", "deactivated", "draining", "drained", "disconnected", "recovering", "unreachable"),
];
const ORDERS = [
  ["", "Hostname"],
  ["cpus", "CPUs used"],
  ["mem", "Memory used"],
  ["tasks", "Tasks"],
];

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
  here().fields.search || here().fields.state
    ? "No agent matches."
    : "No agent has joined. Start one with offerd agent.";

export function agents(scope) {
  const draw = (rows) => {
    const has = (name) => rows.some((row) => row.total[name]);
    const columns = [
      ["Agent", (row) => link("agent", { id: row.id }, row.hostname || row.id)],
      ["State", (row) => badge(row.state)],
      ["CPUs", (row) => meter("cpus", row)],
      ["Memory", (row) => meter("mem", row)],
      has("gpus") && ["GPUs", (row) => meter("gpus", row), "wide"],
      has("disk") && ["Disk", (row) => meter("disk", row), "wide"],
      ["Tasks", (row) => number(row.tasks), "right"],
      ["Attributes", attributes, "wide"],
      ["Joined", (row) => ago(row.registered), "right.wide"],
    ];
    return table("Agents", columns, rows);
  };
  return [
    heading(
      "Agents",
      h("div.tools", searchBox(scope, "Search hostname, ID or attribute"), choice(scope, "State", "state", STATES)),
    ),
    agentMap(scope, none),
    card(
      "List",
      choice(scope, "Sort by", "sort", ORDERS),
      list(scope, "agents", { fields: () => picked("search", "state", "sort"), draw, none }),
    ),
  ];
}

export function agent(scope, { id }) {
  const byRole = (title, held) => {
    const columns = [
      ["Role", ([role]) => roleLink(role)],
      ["Resources", ([, resources]) => amounts(resources)],
    ];
    return card(
      title,
      null,
      Object.keys(held).length ? table(title, columns, Object.entries(held)) : empty("Nothing."),
    );
  };
  const draw = (it) => [
    heading(it.hostname || it.id, badge(it.state)),
    card(
      "",
      null,
      meters(it),
      facts({
        ID: h("code", it.id),
        Address: it.url,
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
    h("div.columns", byRole("Used", it.used_by_role), byRole("Reserved", it.reserved)),
  ];
  return [
    panel(scope, () => get("agent", { id }), draw),
    taskCard(scope, { agent: id }),
    card(
      "Offers",
      null,
      offerList(scope, () => ({ agent: id }), 10),
    ),
  ];
}
