// The tree of roles, with what each has against its guarantee and its limit.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, duration, number, own, percent, resourceTitle } from "./format.js";
import { here, href } from "./route.js";
import { whyCard } from "./waiting.js";
import {
  bar,
  card,
  choice,
  empty,
  filters,
  heading,
  legend,
  list,
  muted,
  panel,
  picked,
  resourceChoices,
  searchBox,
  table,
} from "./widgets.js";

const SUMMARIZED = 9;
const HEADROOM = 1.1; // All bars have one scale, which ends a little past the largest figure.
export const QUOTA_MARKS = { Guarantee: "guarantee", Limit: "limit" };
const NONE = "No role is known yet. A role appears once a framework, a weight, a quota or a reservation names it.";

export function roles(scope) {
  const resource = choice(scope, "Resource", "resource", resourceChoices({}));
  const draw = (rows, { cluster }) => {
    resource.offer(resourceChoices(cluster));
    return table("Roles", columns(here().fields.resource ?? "cpus", rows, cluster), rows);
  };
  const none = () => (here().fields.search || here().fields.role ? "No role matches." : NONE);
  const key = legend({ Used: "used", Offered: "offered", ...QUOTA_MARKS });
  return [
    heading("Roles", muted("Amounts include the roles below. A share is a role's largest part of any resource.")),
    card(
      "",
      [searchBox(scope, "Search roles"), resource, filters(scope, "role"), key],
      list(scope, "roles", { fields: () => picked("search", "role"), draw, none, size: 100 }),
    ),
    whyCard(scope, () => here().fields.role),
  ];
}

export function roleSummary(scope) {
  const draw = ({ roles: rows, cluster }) => {
    const [name, , share, , standing] = columns("cpus", rows, cluster);
    return rows.length ? table("Roles", [name, standing, share], rows) : empty(NONE);
  };
  return panel(scope, () => get("roles", { limit: SUMMARIZED }), draw);
}

function columns(resource, rows, cluster) {
  const names = new Set(rows.map((role) => role.name));
  const of = (amounts) => own(amounts, resource);
  const figure = (kind) => (role) => (of(role[kind]) === undefined ? muted("–") : amount(resource, of(role[kind])));
  const reach = (role) => [
    (of(role.used) ?? 0) + (of(role.offered) ?? 0),
    of(role.guarantee) ?? 0,
    of(role.limit) ?? 0,
  ];
  const scale = Math.min(of(cluster) ?? Infinity, HEADROOM * Math.max(...rows.flatMap(reach)));
  const standing = (role) =>
    bar(of(role.used), of(role.offered), scale, { guarantee: of(role.guarantee), limit: of(role.limit) });
  const count = (role) => h("a", { href: href("frameworks", { role: role.name }) }, number(role.frameworks));
  return [
    ["Role", (role) => branch(role, names)],
    ["Weight", (role) => number(role.weight), "right"],
    [
      "Share",
      (role) => h("span", { title: `${percent(role.weighted_share)} after its weight` }, percent(role.share)),
      "right",
    ],
    ["Used", figure("used"), "right"],
    [`${resourceTitle(resource)} against quota`, standing, "stretch"],
    ["Guarantee", figure("guarantee"), "right"],
    ["Limit", figure("limit"), "right"],
    ...(rows.some((role) => role.max_run_time)
      ? [["Max run time", (role) => (role.max_run_time ? duration(role.max_run_time) : muted("–")), "right.wide"]]
      : []),
    ["Reserved", figure("reserved"), "right.wide"],
    ["Quota", verdict, "wide"],
    ["Frameworks", (role) => (role.frameworks ? count(role) : muted("–")), "right.wide"],
    [
      "See",
      (role) => h("a", { href: href("tasks", { role: role.name }), "aria-label": `Tasks of ${role.name}` }, "Tasks"),
      "wide",
    ],
  ];
}

/** A role whose parent is not on the page has its full name. */
function branch({ name }, shown) {
  let [depth, above] = [0, name];
  while (shown.has((above = above.slice(0, Math.max(above.lastIndexOf("/"), 0))))) depth += 1;
  const text = depth ? name.slice(name.lastIndexOf("/") + 1) : name;
  const anchor = h("a.name", { href: href("roles", { role: name }), title: name, "aria-label": name }, text);
  return h(`span.branch.${depth ? "below" : "top"}`, { style: { "--depth": depth } }, anchor);
}

function verdict({ name, guarantee, consumed, at_limits: limits }) {
  const [[role, full] = []] = Object.entries(limits);
  const whose = role === name ? "its limit" : `${role}'s limit`;
  if (full) return h("span.badge.warn", `at ${whose} of ${full.join(", ")}`);
  const short = Object.keys(guarantee).filter((it) => (own(consumed, it) ?? 0) < guarantee[it]);
  if (short.length) return h("span.badge.plain", `below its guarantee of ${short.join(", ")}`);
  return Object.keys(guarantee).length ? h("span.badge.good", "guarantee met") : muted("–");
}
