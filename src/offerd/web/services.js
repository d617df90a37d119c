// Services: the list, and one service.

import { rollBack, scaleService } from "./actions.js";
import { h, patch } from "./dom.js";
import { number } from "./format.js";
import { attemptsCard, failuresCard, logLinks } from "./job-attempts.js";
import { callouts, cause, workLoader, namedList, progress, settingsCard, unavailable, userLink } from "./job-parts.js";
import {
  actions,
  agentLink,
  ago,
  badge,
  card,
  empty,
  facts,
  finder,
  heading,
  link,
  muted,
  panel,
  roleLink,
  table,
} from "./widgets.js";

const INSTANCES_SHOWN = 100;
const NONE = ["No service is defined. Put one in a file, and run ", h("code", "offerd apply FILE"), "."];

/** An endpoint is only text, since it need not speak HTTP. */
const address = (endpoint) => h("code.address", endpoint);
const healthBar = (it) =>
  progress(
    [
      ["good", it.updated],
      ["offered", it.healthy - it.updated],
    ],
    Math.max(it.count, it.healthy),
  );

export function services(scope) {
  const endpoints = ({ endpoints: [first, ...rest] }) =>
    first ? [address(first), rest.length > 0 && muted(` +${number(rest.length)}`)] : muted("–");
  const columns = [
    ["Service", (it) => [link("service", { id: it.name }, it.name), cause(it)], "wraps"],
    ["State", (it) => badge(it.state)],
    [
      "Healthy",
      (it) =>
        h("span.meter.tasks", h("span", h("span", number(it.healthy), muted(" / ", number(it.count)))), healthBar(it)),
    ],
    ["Version", (it) => [it.version, it.state === "updating" && muted(` on ${it.updated} of ${it.count}`)], "wide"],
    ["Endpoints", endpoints, "wide"],
    ["User", (it) => userLink("services", it.user), "wide"],
    ["Role", (it) => roleLink(it.role), "wide"],
    ["Changed", (it) => ago(it.changed), "right.wide"],
  ];
  const isUrgent = (it) => (it.state === "failing" ? 2 : Number(it.state !== "running"));
  const draw = (rows) => table("Services", columns, rows);
  return [
    heading("Services"),
    card("", finder(scope, "Search name, user or role"), namedList(scope, "services", { isUrgent, draw, none: NONE })),
  ];
}

export function service(scope, { id }) {
  const settings = h("div");
  const draw = (it) => {
    patch(settings, settingsCard(it.settings));
    return [
      heading(it.name, badge(it.state), actions(scaleService(it), rollBack(it))),
      callouts(it, it.state === "failing" ? "bad" : "warn"),
      card(
        "",
        null,
        h("div.progress", rollout(it), healthBar(it)),
        facts({
          Version: String(it.version),
          User: userLink("services", it.user),
          Role: roleLink(it.role),
          Changed: ago(it.changed),
        }),
      ),
      card("Instances", null, instances(it)),
    ];
  };
  const fail = (error) => (patch(settings), unavailable(error));
  return [
    panel(scope, workLoader("service", id), draw, { title: id, fail, seconds: 1 }),
    failuresCard(scope, { service: id }),
    attemptsCard(scope, { service: id }),
    settings,
  ];
}

function rollout({ count, healthy, updated, version, instances }) {
  const isRolling = instances.some((it) => it.version !== version);
  const note = (kind, amount, text) => amount > 0 && h("span", h(`i.dot.${kind}`), `${number(amount)} ${text}`);
  return h(
    "div.notes",
    h(
      "strong",
      isRolling
        ? `Updating to version ${version}: ${number(updated)} of ${number(count)} done`
        : `${number(healthy)} of ${number(count)} healthy`,
    ),
    isRolling && note("good", updated, `healthy on version ${version}`),
    note("offered", healthy - updated, "healthy on another version"),
    note("plain", instances.length - healthy, "starting, stopping or unhealthy"),
  );
}

function instances({ name, version, instances: all }) {
  if (!all.length) return empty("No instance runs.");
  const health = (it) => (it.healthy ? "healthy" : it.state === "running" ? "not healthy yet" : it.state);
  const columns = [
    ["Instance", (it) => number(it.index)],
    ["State", (it) => [badge(health(it)), it.endpoint && h("div.detail.narrow", address(it.endpoint))]],
    ["Version", (it) => [it.version, it.version !== version && muted(" (old)")]],
    ["Endpoint", (it) => it.endpoint && address(it.endpoint), "wide"],
    ["Agent", agentLink, "wide"],
    ["Started", (it) => ago(it.started ?? it.launched), "right.wide"],
    ["Logs", (it) => logLinks({ service: name }, it), "right"],
  ];
  const shown =
    all.length > INSTANCES_SHOWN
      ? all.toSorted((one, other) => one.healthy - other.healthy).slice(0, INSTANCES_SHOWN)
      : all;
  return [
    table(
      "Instances",
      columns,
      shown.map((it) => ({ ...it, id: it.task_id })),
    ),
    shown.length < all.length &&
      empty(
        `These are ${INSTANCES_SHOWN} of ${number(all.length)}, with those that are not healthy first. Find another by its index below.`,
      ),
  ];
}
