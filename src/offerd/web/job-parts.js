// What the views of jobs, services and schedules have in common.

import { get, now } from "./api.js";
import { h } from "./dom.js";
import { amount, duration, quoted } from "./format.js";
import { here } from "./route.js";
import { card, empty, facts, link, list, muted, picked, problem } from "./widgets.js";

// These reasons of the master's are about the jobs framework's own calls, which its user neither made nor can change.
const CODES_ABOUT_OFFERS = ["waiting", "refused", "idle", "has_offers", "answered", "suppressed"];
const MAX_EXPLAINED = 5;
const EXPLANATION_MS = 300; // A slower explanation is shown with the next answer.
const BY_NAME = new Intl.Collator("en", { numeric: true });

export const jobLink = ({ id, name }) => h("span.titled", link("job", { id }, name), muted(` #${id}`));
export const userLink = (view, user) => link(view, { user }, user);
export const lasted = ({ started, ended }) => (started ? duration((ended ?? now()) - started) : muted("–"));
export const detail = (...content) => h("div.detail", content);

/** A master without a jobs framework is not at fault, and neither is one whose framework restarts. */
export function unavailable(error) {
  if (error.status === 501) return empty(error.message);
  if (error.status !== 503 || !error.message.includes("jobs framework")) return problem(error);
  const text = `${error.message.replace(/ Try again\.$/, "")} Tasks that run are not affected, and this page keeps trying.`;
  return h("p.callout.warn", { role: "status" }, text);
}

/** A bar in several colors. `parts` are pairs of a class and a count. */
export function progress(parts, total) {
  const width = (count) => `max(2px, ${((100 * count) / Math.max(total, 1)).toFixed(2)}%)`;
  const drawn = parts.filter(([, count]) => count).map(([kind, it]) => h(`i.${kind}`, { style: { width: width(it) } }));
  return h("span.track", { "aria-hidden": "true" }, drawn);
}

/** Returns a function that gives the jobs or services which wait for resources the deciding cause of the master. */
export function explainer() {
  const [causes, asking] = [new Map(), new Set()];
  const keyOf = ({ wait }) => wait?.framework_id && `${wait.framework_id} ${wait.request}`;
  const ask = async ([key, [{ wait }]]) => {
    if (asking.has(key)) return;
    asking.add(key);
    const why = await get("why", { name: wait.framework_id, request: wait.request }).catch(() => null);
    const cause = why?.subjects[0]?.reasons.find((it) => !CODES_ABOUT_OFFERS.includes(it.code));
    causes.set(key, cause && { ...cause, reason: cause.message });
    asking.delete(key);
  };
  return async (works) => {
    const waits = new Map([...Map.groupBy(works.filter(keyOf), keyOf)].slice(0, MAX_EXPLAINED));
    for (const key of causes.keys()) if (!waits.has(key)) causes.delete(key);
    await Promise.race([Promise.all([...waits].map(ask)), new Promise((wake) => setTimeout(wake, EXPLANATION_MS))]);
    return works.map((it) => ({ ...it, wait: causes.get(keyOf(it)) ?? it.wait }));
  };
}

export function workLoader(kind, name) {
  const explain = explainer();
  return async () => (await explain([await get(`jobs/${kind}`, { name })]))[0];
}

/** Says why work waits, and why it failed. */
export function callouts({ wait, reason }, tone) {
  return [
    reason && h(`p.callout.${tone}`, reason),
    wait &&
      h(
        "div.callout.warn",
        h("p", h("strong", "Why it waits: "), wait.reason),
        [wait.outlook, wait.remedy].map((text) => text && h("p", text)),
      ),
  ];
}

export function settingsCard(settings) {
  if (!settings) return card("Settings", null, empty("Only those who may read its sandboxes see its settings."));
  const { command, role, ...rest } = settings;
  const shown = (name, value) =>
    typeof value === "number"
      ? amount(name, value)
      : h("code", typeof value === "string" ? value : JSON.stringify(value));
  return card(
    "Settings",
    null,
    command?.length > 0 && h("pre.command-line", command.map(quoted).join(" ")),
    facts(Object.fromEntries(Object.entries(rest).map(([name, value]) => [name, shown(name, value)]))),
  );
}

/** A list of services or schedules. The jobs framework gives them all, so they are searched and cut here. */
export function namedList(scope, kind, { isUrgent, draw, none }) {
  const explain = explainer();
  const load = async ({ offset, limit }) => {
    const { search = "", user } = picked("search", "user");
    const matches = (it) => `${it.name} ${it.user} ${it.role}`.toLowerCase().includes(search.trim().toLowerCase());
    const found = (await get(`jobs/${kind}`)).filter((it) => (!user || it.user === user) && matches(it));
    found.sort((one, other) => isUrgent(other) - isUrgent(one) || BY_NAME.compare(one.name, other.name));
    return { total: found.length, [kind]: await explain(found.slice(offset, offset + limit)) };
  };
  const isFiltered = () => here().fields.search || here().fields.user;
  return list(scope, kind, { load, draw, fail: unavailable, none: () => (isFiltered() ? `No ${kind} match.` : none) });
}
