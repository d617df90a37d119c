// Frameworks, and the offers that they have not answered.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, counted, duration, moment, number, percent } from "./format.js";
import { FIRST_PAGES, changed, here } from "./route.js";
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
  roleLink,
  suggestion,
  table,
  tally,
  titled,
} from "./widgets.js";

const STATES = [["", "All"], ...titled("live", "active", "inactive", "disconnected", "recovered", "completed")];
const MAX_ROLES = 3;

const some = (count) => (count ? number(count) : muted("–"));

export function frameworks(scope) {
  // A user's jobs have a framework for each role, and those share their name.
  const named = ({ id, name, roles }) =>
    h("span.stack", link("framework", { id }, name || id), h("span.muted.narrow", h("span.name", roles.join(", "))));
  const columns = [
    ["Framework", named],
    ["State", (row) => badge(row.state)],
    ["Roles", (row) => roleLinks(row.roles, MAX_ROLES), "wide"],
    ["User", (row) => h("span.name", row.user), "wide"],
    ["Share", (row) => h("span.share", bar(row.share, 0, 1), percent(row.share)), "wide"],
    ["CPUs", (row) => some(row.used.cpus), "right.wide"],
    ["Memory", (row) => (row.used.mem ? amount("mem", row.used.mem) : muted("–")), "right.wide"],
    ["Running", (row) => some(row.tasks.TASK_RUNNING), "right"],
    ["Failed", (row) => some(row.tasks.TASK_FAILED), "right.wide"],
    [
      "Offers",
      (row) => (row.offers ? link("offers", { framework: row.id }, number(row.offers)) : muted("–")),
      "right.wide",
    ],
    [
      "Waiting",
      (row) => (row.requests ? link("waiting", { framework: row.id }, number(row.requests)) : muted("–")),
      "right",
    ],
    ["Subscribed", (row) => ago(row.registered), "right.wide"],
  ];
  const fields = () => picked("search", "user", "state", "role");
  const none = () =>
    Object.values(fields()).some(Boolean)
      ? "No framework matches."
      : suggestion("No framework has subscribed.", "offerd run -- echo hello");
  const tools = [finder(scope, "Search name or ID"), choice(scope, "State", "state", STATES), filters(scope, "role")];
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

/** One row for each framework, since one may have an offer of every agent. A filter shows the offers themselves too. */
export function offers(scope) {
  const names = ["framework", "agent", "role"];
  const fields = () => picked(...names, "search", "user");
  const only = (framework) => changed({ framework, ...FIRST_PAGES });
  const columns = [
    ["Offered to", frameworkLink],
    ["Roles", (row) => roleLinks(row.roles, MAX_ROLES), "wide"],
    ["Offers", (row) => h("a", { href: only(row.framework_id) }, counted(row.offers, "offer"))],
    ["Agents", (row) => number(row.agents), "right.wide"],
    ["Resources", (row) => amounts(row.resources), "wide"],
    ["Oldest", (row) => duration(row.age), "right"],
  ];
  const holders = list(scope, "holders", {
    fields,
    load: (asked) => get("offer-holders", asked),
    none: () => (Object.values(fields()).some(Boolean) ? "No offer matches." : "No offer is open."),
    draw: (rows) => table("Holders of offers", columns, rows),
  });
  const each = card("Each offer", null, offerList(scope, fields, 50));
  const follow = () => (each.hidden = !isFiltered(...names, "search"));
  scope.onChange(follow);
  follow();
  return [
    heading("Offers", muted("What frameworks have been offered and have not answered, oldest first.")),
    card("", [finder(scope, "Search framework, role or agent"), filters(scope, ...names)], holders),
    each,
  ];
}

export function offerList(scope, fields, size) {
  const columns = [
    here().view !== "framework" && ["Offered to", frameworkLink, here().view === "offers" ? "wide" : ""],
    ["Role", (row) => roleLink(row.role), "wide"],
    here().view !== "agent" && ["Agent", agentLink],
    ["Resources", (row) => h("div.wrapped", amounts(row.resources))],
    ["For request", (row) => (row.request ? h("span.name", row.request) : muted("–")), "wide"],
    ["Age", (row) => duration(row.age), "right"],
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
