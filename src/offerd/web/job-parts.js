// What the views of jobs, services and schedules have in common.

import { announce, get, now, pauseAfter } from "./api.js";
import { h } from "./dom.js";
import { amount, duration, quoted } from "./format.js";
import { advice } from "./waiting.js";
import { card, empty, facts, isFiltered, link, list, muted, picked, problem } from "./widgets.js";

// These reasons of the master's are about the jobs framework's own calls, which its user neither made nor can change.
const CODES_ABOUT_OFFERS = ["waiting", "refused", "idle", "has_offers", "answered", "suppressed"];
const EXPLANATION_MS = 200; // If the first explanation takes longer, the view is drawn again once it has come.
const BY_NAME = new Intl.Collator("en", { numeric: true });

export const jobLink = ({ id, name }) => h("span.titled", link("job", { id }, name), muted(` #${id}`));
export const userLink = (view, user) => link(view, { user }, user);
export const lasted = ({ started, ended }) => (started ? duration((ended ?? now()) - started) : muted("–"));
export const detail = (...content) => h("div.detail", content);
export const cause = ({ reason, wait }) => (reason || wait) && detail(reason || wait.reason);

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
  let [causes, asked, asking, due] = [new Map(), [], null, 0];
  const keyOf = (framework, request) => `${framework} ${request}`;
  const causeOf = ({ reasons }) => reasons.find((it) => !CODES_ABOUT_OFFERS.includes(it.code));
  const ask = async (names) => {
    const started = performance.now();
    const { requests } = await get("requests", { named: names.join() }).catch(() => ({ requests: [] }));
    causes = new Map(requests.map((it) => [keyOf(it.framework_id, it.name), causeOf(it)]));
    [asked, asking, due] = [names, null, performance.now() + pauseAfter(started)];
  };
  return async (works) => {
    const names = [...new Set(works.map((it) => it.wait?.request).filter(Boolean))];
    if (names.some((it) => !asked.includes(it) || performance.now() > due)) {
      const timeout = new Promise((wake) => setTimeout(wake, EXPLANATION_MS, true));
      const isLate = await Promise.race([(asking ??= ask(names)), timeout]);
      if (isLate && !due) asking.then(() => causes.size && announce("refresh"));
    }
    return works.map((it) => {
      const found = causes.get(keyOf(it.wait?.framework_id, it.wait?.request));
      return found ? { ...it, wait: { ...found, reason: found.message } } : it;
    });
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
    wait && h("div.callout.warn", h("p", h("strong", "Why it waits: "), wait.reason), advice(wait)),
  ];
}

export function settingsCard(settings) {
  if (!settings) return card("Settings", null, empty("Only those who may read its sandboxes see its settings."));
  const { command, role, ...rest } = settings;
  const spaced = (value) => JSON.stringify(value, null, 1).replace(/\n */g, " "); // So it wraps between its items.
  const shown = (name, value) =>
    typeof value === "number" ? amount(name, value) : h("code", typeof value === "string" ? value : spaced(value));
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
  const nothing = () => (isFiltered("search", "user") ? `No ${kind} match.` : none);
  return list(scope, kind, { load, draw, fail: unavailable, none: nothing });
}
