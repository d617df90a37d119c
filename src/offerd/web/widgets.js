// The parts that views are made of.

import { get, now, viewerName } from "./api.js";
import { h, patch } from "./dom.js";
import { amount, duration, moment, number, own, percent, resourceNames, resourceTitle, words } from "./format.js";
import { FIRST_PAGES, change, changed, here, href } from "./route.js";

const TYPING_MS = 200;
const NOTICE_MS = 8000;
const TONES = {
  good: ["running", "active", "healthy"],
  busy: ["staging", "starting", "killing", "draining", "recovering", "recovered", "updating", "stopping", "removing"],
  warn: [
    "unreachable",
    "disconnected",
    "inactive",
    "deactivated",
    "drained",
    "unknown",
    "waiting",
    "preempted",
    "missed",
  ],
  bad: ["failed", "error", "lost", "dropped", "gone", "gone by operator", "unhealthy", "failing"],
  done: ["finished", "succeeded"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(words(state))) ?? "plain";
export const badge = (state) => h(`span.badge.${toneOf(state)}`, words(state));
export const chips = (texts) =>
  h(
    "span.chips",
    texts.map((text) => h("span.chip", text)),
  );
export const muted = (...content) => h("span.muted", content);
export const empty = (...content) => h("p.empty", content);
export const suggestion = (text, command) => [text, " Try ", h("code", command), "."];
export const link = (view, fields, text) => h("a.name", { href: href(view, fields), title: text }, text);
export const frameworkLink = (row) =>
  link("framework", { id: row.framework_id }, row.framework_name || row.framework_id);
export const roleLink = (role) => link("roles", { role }, role);

/** Shows the count of each state, except for the state `shownElsewhere`. */
export function tally(counts, shownElsewhere) {
  return Object.entries(counts)
    .filter(([state, count]) => count && state !== shownElsewhere)
    .map(([state, count]) => h("span", h(`i.dot.${toneOf(state)}`), `${number(count)} ${words(state)}`));
}

export function agentLink({ agent_id: id, hostname }) {
  return hostname === null ? h("span.name.muted", { title: `${id} has left` }, id) : link("agent", { id }, hostname);
}

/** How long ago a time was, or how far off it is. An agent's clock may be a little ahead of the master's. */
export function ago(seconds) {
  if (!seconds) return muted("–");
  const age = now() - seconds;
  return h("span.time", { title: moment(seconds) }, age < -2 ? `in ${duration(-age)}` : `${duration(age)} ago`);
}

export function heading(title, ...beside) {
  return h("div.heading", h("h1", title), beside);
}

/** The place in a heading for the buttons of `actions.js`. */
export const actions = (...buttons) => h("div.actions", buttons);

export const field = (label, attributes) => h("label.field", h("span", label), h("input", attributes));
export const checkbox = (label, attributes) =>
  h("label.choice", h("input", { type: "checkbox", ...attributes }), label);

/** Says for a few seconds what has been done. */
export function notify(text) {
  const notice = h("p", text);
  document.getElementById("notices").replaceChildren(notice);
  setTimeout(() => notice.remove(), NOTICE_MS);
}

export function card(title, tools, ...content) {
  return h(
    "section.card",
    (title || tools) && h("div.card-head", title && h("h2", title), h("div.tools", tools)),
    content,
  );
}

/** Shows pairs of a name and a value. Pairs without a value are left out. */
export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value);
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

export function labels(list) {
  return list.length > 0 && chips(list.map(({ key, value }) => (value === undefined ? key : `${key}=${value}`)));
}

export function legend(entries) {
  return h(
    "ul.legend",
    Object.entries(entries).map(([text, kind]) => h("li", h(`i.swatch.${kind}`), text)),
  );
}

/** A bar of what is used and offered out of a total. `marks` maps a CSS class to an amount to mark. */
export function bar(used = 0, offered = 0, total = 0, marks = {}) {
  const part = (value) => `${Math.min(100, (100 * value) / (total || Infinity)).toFixed(2)}%`;
  const drawn = Object.entries(marks).filter(([, value]) => value !== undefined);
  return h(
    "span.bar",
    { "aria-hidden": "true" },
    h("span.track", h("i.used", { style: { width: part(used) } }), h("i.offered", { style: { width: part(offered) } })),
    drawn.map(([kind, value]) => h(`i.mark.${kind}`, { style: { left: part(value) } })),
  );
}

/** A bar with figures for one resource. `holder` is anything that has `used`, `offered` and `total`. */
export function meter(name, holder) {
  const [used, offered, total] = [holder.used, holder.offered, holder.total].map((it) => own(it, name) ?? 0);
  if (!total) return muted("–");
  const title = `${percent(used / total)} used, ${percent(offered / total)} offered`;
  return h(
    "span.meter",
    { title },
    h("span", amount(name, used), muted(" / ", amount(name, total))),
    bar(used, offered, total),
  );
}

export function meters(holder) {
  return facts(
    Object.fromEntries(resourceNames(holder.total).map((name) => [resourceTitle(name), meter(name, holder)])),
  );
}

/** Each column is its title, a function of a row, and maybe a class: `right`, or `wide` to hide it on a phone. */
export function table(label, columns, rows) {
  const shown = columns.filter(Boolean);
  const head = h(
    "tr",
    shown.map(([title, , kind = ""]) => h(`th.${kind}`, { scope: "col" }, title)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      { "data-key": row.id ?? row.name },
      shown.map(([, cell, kind = ""]) => h(`td.${kind}`, cell(row))),
    ),
  );
  return h("div.scroller", { tabindex: 0 }, h("table", { "aria-label": label }, h("thead", head), h("tbody", body)));
}

export function problem(error) {
  return h("p.problem", { role: "alert" }, error.message);
}

/** An element that shows `draw(await load())`, and stays up to date with the cluster and with the address. */
export function panel(scope, load, draw, { seconds, title, fail = problem } = {}) {
  const box = h("div.panel", h("p.empty.loading", "Loading…"));
  const show = (value) => patch(box, draw(value));
  // The first panel of a view draws its heading, so an error in its place needs one.
  const head = ({ status }) =>
    box.matches("main > :first-child") && heading(title ?? (status === 404 ? "Not found" : "Not available"));
  box.refresh = scope.watch({ load, seconds, show, box, fail: (error) => patch(box, head(error), fail(error)) });
  scope.onChange(box.refresh);
  return box;
}

/** A panel with one page of a list. `key` is the field of the address that has the page's number. */
export function list(scope, kind, { fields = () => ({}), draw, none, size = 50, key = "page", load, ...options }) {
  const page = () => Math.max(1, parseInt(here().fields[key], 10) || 1);
  const fetchPage = load ?? ((asked) => get(kind, asked));
  const drawPage = (answer) => {
    const rows = answer[kind];
    if (!answer.total) return [empty(typeof none === "function" ? none() : none), dropped(kind, answer)];
    return [
      rows.length ? draw(rows, answer) : empty("This page is past the end."),
      pager(answer.total, page(), size, key),
      dropped(kind, answer),
    ];
  };
  return panel(scope, () => fetchPage({ ...fields(), offset: (page() - 1) * size, limit: size }), drawPage, options);
}

function dropped(kind, { dropped: count, dropped_failures: failures }) {
  const noun = count === 1 ? kind.slice(0, -1) : kind;
  const among = failures ? number(failures) : "none";
  return count > 0 && empty(`The master has dropped ${number(count)} ended ${noun}, of which ${among} had failed.`);
}

function pager(total, page, size, key) {
  const last = Math.ceil(total / size);
  const step = (text, to) =>
    to >= 1 && to <= last && to !== page
      ? h("a.button", { href: changed({ [key]: to > 1 && to }) }, text)
      : h("a.button", { role: "link", "aria-disabled": "true", tabindex: -1 }, text);
  const range = page <= last && `${number((page - 1) * size + 1)}–${number(Math.min(page * size, total))} of `;
  const steps = [
    step("First", 1),
    step("Previous", Math.min(page - 1, last)),
    step("Next", page + 1),
    step("Last", last),
  ];
  return (last > 1 || page > 1) && h("nav.pager", { "aria-label": "Pages" }, muted(range, number(total)), steps);
}

/** Controls keep their value in the address, and follow it. */
function bound(scope, control, name, standard = "") {
  const follow = () => (control.value = here().fields[name] ?? standard);
  scope.onChange(() => (control.matches("input:focus") && control.isTyping) || follow());
  follow();
  return control;
}

export function searchBox(scope, label) {
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, "aria-keyshortcuts": "/" });
  let timer;
  input.oninput = () => {
    clearTimeout(timer);
    input.isTyping = true;
    timer = setTimeout(() => {
      if (!scope.signal.aborted) change({ search: input.value, ...FIRST_PAGES });
      timer = setTimeout(() => (input.isTyping = false), TYPING_MS);
    }, TYPING_MS);
  };
  return bound(scope, input, "search");
}

/** A search box, and a filter for the viewer's own work. They keep `search` and `user` in the address. */
export function finder(scope, label) {
  const mine = checkbox("", { onchange: () => change({ user: input.checked && viewerName(), ...FIRST_PAGES }) });
  const [input, text] = mine.childNodes;
  const follow = () => {
    const { user } = here().fields;
    input.checked = Boolean(user);
    text.data = user && user !== viewerName() ? `Of ${user}` : "Mine";
    mine.hidden = !(user || viewerName());
  };
  scope.onChange(follow);
  follow();
  return [searchBox(scope, label), mine];
}

/** `choices` are pairs of a value and its title, and the first is the default. `offer` replaces them. */
export function choice(scope, label, name, choices) {
  const select = h("select", { onchange: () => change({ [name]: select.value, ...FIRST_PAGES }) });
  const offer = (pairs) => {
    const chosen = here().fields[name] ?? pairs[0][0];
    const all = pairs.some(([value]) => value === chosen) ? pairs : [...pairs, [chosen, chosen]];
    patch(
      select,
      all.map(([value, title]) => h("option", { value }, title)),
    );
    if (select.value !== chosen) select.value = chosen;
  };
  offer(choices);
  return Object.assign(h("label.choice", muted(label), bound(scope, select, name, choices[0][0])), { offer });
}

export const titled = (...values) => values.map((it) => [it, it[0].toUpperCase() + it.slice(1)]);
export const resourceChoices = (total) => resourceNames({ cpus: 0, ...total }).map((it) => [it, resourceTitle(it)]);

/** The filters that a link has set, each of which a click takes away. */
export function filters(scope, ...names) {
  const box = h("span.chips");
  const without = (name) => changed({ [name]: "", ...FIRST_PAGES });
  const chip = (name, value) =>
    h("a.chip", { href: without(name), title: "Remove this filter" }, `${name}: ${value} ×`);
  const draw = () =>
    patch(
      box,
      names.map((name) => here().fields[name] && chip(name, here().fields[name])),
    );
  scope.onChange(draw);
  draw();
  return box;
}

export const isFiltered = (...names) => names.some((name) => here().fields[name]);

/** Returns the named fields of the address. */
export function picked(...names) {
  return Object.fromEntries(names.map((name) => [name, here().fields[name]]));
}
