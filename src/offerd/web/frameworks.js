// Frameworks, and the offers that they hold.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, duration, moment, number, percent } from "./format.js";
import { here } from "./route.js";
import { taskCard } from "./tasks.js";
import { requestList, whyCard } from "./waiting.js";
import {
  agentLink,
  ago,
  badge,
  bar,
  card,
  chips,
  choice,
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
  tally,
  titled,
} from "./widgets.js";

const STATES = [["", "All"], ...titled("live", "active", "inactive", "disconnected", "recovered", "completed")];
const MAX_ROLES = 3;

const some = (count) => (count ? number(count) : muted("–"));

export function frameworks(scope) {
  const columns = [
    ["Framework", (row) => link("framework", { id: row.id }, row.name || row.id)],
    ["State", (row) => badge(row.state)],
    ["Roles", (row) => roleLinks(row.roles, MAX_ROLES), "wide"],
    ["User", (row) => h("span.name", row.user), "wide"],
    ["Share", (row) => h("span.share", bar(row.share, 0, 1), percent(row.share))],
    ["CPUs", (row) => some(row.used.cpus), "right"],
    ["Memory", (row) => (row.used.mem ? amount("mem", row.used.mem) : muted("–")), "right"],
    ["Running", (row) => some(row.tasks.TASK_RUNNING), "right"],
    ["Failed", (row) => some(row.tasks.TASK_FAILED), "right.wide"],
    ["Offers", (row) => (row.offers ? link("offers", { framework: row.id }, number(row.offers)) : muted("–")), "right"],
    [
      "Waiting",
      (row) => (row.requests ? link("waiting", { framework: row.id }, number(row.requests)) : muted("–")),
      "right",
    ],
    ["Subscribed", (row) => ago(row.registered), "right.wide"],
  ];
  const fields = () => picked("search", "state", "role");
  const none = () =>
    Object.values(fields()).some(Boolean) ? "No framework matches." : "No framework has subscribed. Try offerd run.";
  const tools = [
    searchBox(scope, "Search name or ID"),
    choice(scope, "State", "state", STATES),
    filters(scope, "role"),
  ];
  return [
    heading("Frameworks"),
    card("", tools, list(scope, "frameworks", { fields, none, draw: (rows) => table("Frameworks", columns, rows) })),
  ];
}

export function framework(scope, { id }) {
  const draw = (it) => [
    heading(it.name || it.id, badge(it.state)),
    card(
      "",
      null,
      facts({
        Used: amounts(it.used),
        Offered: amounts(it.offered),
        "Dominant share": percent(it.share),
        Tasks: Object.keys(it.tasks).length && h("span.notes", tally(it.tasks)),
      }),
      facts({
        ID: h("code", it.id),
        Roles: it.roles.length && roleLinks(it.roles),
        Suppressed: it.suppressed_roles.length && roleLinks(it.suppressed_roles),
        User: it.user,
        Principal: it.principal,
        Host: it.hostname,
        "Its own page": /^https?:\/\//i.test(it.webui_url)
          ? h("a", { href: it.webui_url, rel: "noreferrer" }, it.webui_url)
          : it.webui_url,
        Subscribed: it.registered && moment(it.registered),
        Completed: it.unregistered && moment(it.unregistered),
        "Failover timeout": duration(it.failover_timeout),
        Checkpoints: it.checkpoint ? "Yes" : "No",
        Capabilities: it.capabilities.length && chips(it.capabilities.map((name) => name.toLowerCase())),
        Labels: labels(it.labels),
      }),
    ),
  ];
  return [
    panel(scope, () => get("framework", { id }), draw),
    taskCard(scope, { framework: id }),
    h(
      "div.columns",
      card("Waiting requests", null, requestList(scope, { fields: () => ({ framework: id }), size: 5 })),
      whyCard(scope, () => id),
    ),
    card(
      "Offers",
      null,
      offerList(scope, () => ({ framework: id }), 10),
    ),
  ];
}

export function offers(scope) {
  const names = ["framework", "agent", "role"];
  return [
    heading("Offers", muted("What frameworks hold and have not answered, longest first."), filters(scope, ...names)),
    card(
      "",
      null,
      offerList(scope, () => picked(...names), 50),
    ),
  ];
}

export function offerList(scope, fields, size) {
  const columns = [
    here().view !== "framework" && ["Held by", frameworkLink],
    ["Role", (row) => roleLink(row.role), "wide"],
    here().view !== "agent" && ["Agent", agentLink],
    ["Resources", (row) => amounts(row.resources)],
    ["For request", (row) => (row.request ? h("span.name", row.request) : muted("–")), "wide"],
    ["Held for", (row) => duration(row.age), "right"],
  ];
  return list(scope, "offers", {
    fields,
    size,
    key: "offers",
    none: "No offer is open.",
    draw: (rows) => table("Offers", columns, rows),
  });
}

function roleLinks(roles, most = Infinity) {
  return h(
    "span.links",
    roles.slice(0, most).map(roleLink),
    roles.length > most && muted(`and ${roles.length - most} more`),
  );
}
