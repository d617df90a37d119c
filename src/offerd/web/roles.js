// The tree of roles, with what each has against its guarantee and its limit.

import { changeQuota } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, duration, number, own, percent, resourceTitle } from "./format.js";
import { here, href } from "./route.js";
import { whyCard } from "./waiting.js";
import {
  actions,
  bar,
  card,
  choice,
  empty,
  facts,
  filters,
  finder,
  heading,
  legend,
  list,
  muted,
  panel,
  picked,
  resourceChoices,
  roleLink,
  table,
} from "./widgets.js";

const SUMMARIZED = 6;
const HEADROOM = 1.1; // All bars have one scale, which ends a little past the largest figure.
export const QUOTA_MARKS = { Guarantee: "guarantee", Limit: "limit" };
const NONE = "No role is known yet. A role appears once a framework, a weight, a quota or a reservation names it.";

export function roles(scope) {
  const resource = choice(scope, "Resource", "resource", resourceChoices({}));
  const draw = (rows, { cluster }) => {
    resource.offer(resourceChoices(cluster));
    return table("Roles", columns(here().fields.resource ?? "cpus", rows, cluster), rows);
  };
  const fields = () => picked("search", "user", "role");
  const none = () => (Object.values(fields()).some(Boolean) ? "No role matches." : NONE);
  const key = legend({ Used: "used", Offered: "offered", ...QUOTA_MARKS });
  key.classList.add("wide");
  return [
    heading("Roles", muted("Amounts include the roles below. A share is a role's largest part of any resource.")),
    chosenRole(scope),
    card(
      "",
      [finder(scope, "Search roles"), resource, filters(scope, "role"), key],
      list(scope, "roles", { fields, draw, none, size: 100 }),
    ),
    whyCard(scope, () => here().fields.role),
  ];
}

/** The role that the address names, in full. */
function chosenRole(scope) {
  const load = async () => {
    const { role } = here().fields;
    return role && (await get("roles", { role, limit: 1 })).roles.find(({ name }) => name === role);
  };
  const draw = (role) =>
    role &&
    card(
      role.name,
      actions(changeQuota(role)),
      facts({
        Quota: verdict(role),
        Guarantee: amounts(role.guarantee),
        Limit: amounts(role.limit),
        Used: amounts(role.used),
        Reserved: amounts(role.reserved),
        Weight: number(role.weight),
        See: h(
          "span.links",
          ["Tasks", "Waiting", "Frameworks"].map((it) =>
            h("a", { href: href(it.toLowerCase(), { role: role.name }) }, it),
          ),
        ),
      }),
    );
  return panel(scope, load, draw);
}

/** The roles that use the most. */
export function roleSummary(scope) {
  const draw = ({ roles: rows, cluster }) => {
    const columns = [
      ["Role", (role) => h("span.stack", roleLink(role.name), heldBy(role))],
      ["CPUs against quota", standing("cpus", rows, cluster), "wide"],
      ["Used", (role) => parted(role.used), "right"],
    ];
    return rows.length ? table("Roles", columns, rows) : empty(NONE);
  };
  return panel(scope, () => get("roles", { limit: SUMMARIZED, sort: "use" }), draw);
}

/** Amounts that wrap only between two resources. */
function parted(resources) {
  return h(
    "span.amounts",
    amounts(resources)
      .split(" · ")
      .map((it) => h("span", it)),
  );
}

/** Returns the function that draws a role's bar. */
function standing(resource, rows, cluster) {
  const of = (held) => own(held, resource);
  const reach = (role) => [
    (of(role.used) ?? 0) + (of(role.offered) ?? 0),
    of(role.guarantee) ?? 0,
    of(role.limit) ?? 0,
  ];
  const scale = Math.min(of(cluster) ?? Infinity, HEADROOM * Math.max(...rows.flatMap(reach)));
  return (role) =>
    bar(of(role.used), of(role.offered), scale, { guarantee: of(role.guarantee), limit: of(role.limit) });
}

function columns(resource, rows, cluster) {
  const names = new Set(rows.map((role) => role.name));
  const count = (role) => h("a", { href: href("frameworks", { role: role.name }) }, number(role.frameworks));
  const share = (role) => h("span", { title: `${percent(role.weighted_share)} after its weight` }, percent(role.share));
  const some = (kind) => rows.some((role) => Object.keys(role[kind]).length);
  return [
    ["Role", (role) => branch(role, names)],
    ["Weight", (role) => number(role.weight), "right.wide"],
    ["Share", share, "right.wide"],
    [`${resourceTitle(resource)} used`, (role) => amount(resource, own(role.used, resource)), "right"],
    [`${resourceTitle(resource)} against quota`, standing(resource, rows, cluster), "standing.wide"],
    ["Guarantee", (role) => parted(role.guarantee), "wide"],
    ["Limit", (role) => parted(role.limit), "wide"],
    some("reserved") && ["Reserved", (role) => parted(role.reserved), "wide"],
    rows.some((role) => role.max_run_time) && [
      "Max run time",
      (role) => (role.max_run_time ? duration(role.max_run_time) : muted("–")),
      "right.wide",
    ],
    ["Quota", verdict],
    ["Frameworks", (role) => (role.frameworks ? count(role) : muted("–")), "right.wide"],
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

function heldBy({ name, held_by: limits }) {
  const text = ({ role, resource, limit }) =>
    `held by ${role === name ? "its" : `${role}'s`} limit of ${amounts({ [resource]: limit })}`;
  return limits.map((it) => h("span.badge.warn", text(it)));
}

function verdict(role) {
  const { guarantee, consumed, held_by: limits } = role;
  if (limits.length) return h("span.stack", heldBy(role));
  const short = Object.keys(guarantee).filter((it) => (own(consumed, it) ?? 0) < guarantee[it]);
  if (short.length) return h("span.stack", h("span.badge.plain", `below its guarantee of ${short.join(", ")}`));
  return Object.keys(guarantee).length ? h("span.badge.good", "guarantee met") : muted("–");
}
