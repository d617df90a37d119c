// Resource-hours by role and user, day by day.

import { get, now, url } from "./api.js";
import { chart } from "./chart.js";
import { h, patch } from "./dom.js";
import { isSize, number, own, percent, resourceNames, resourceTitle, sum } from "./format.js";
import { changed, here } from "./route.js";
import { bar, card, choice, empty, finder, heading, muted, picked, problem, roleLink, table } from "./widgets.js";

const DAY = 86400;
const SERIES = 7; // Groups past these share one color.
const MAX_ROWS = 200;
const PERIODS = [30, 7, 90, 365].map((days) => [String(days), `Last ${days} days`]);
const GROUPINGS = [
  ["role", "Role"],
  ["user", "User"],
  ["role,user", "Role and user"],
];
const UNITS = new Map([
  ["cpus", "CPU-hours"],
  ["gpus", "GPU-hours"],
  ["mem", "Memory, GB-hours"],
  ["disk", "Disk, GB-hours"],
]);

const unitOf = (name) => UNITS.get(name) ?? `${name}-hours`;
const hoursOf = (hours, name) => (own(hours, name) ?? 0) / (isSize(name) ? 1024 : 1);
const rounded = (hours) => (hours > 0 && hours < 0.001 ? "<0.001" : number(hours));

/** The days of the period, and the query for it. Days are in UTC, as in `offerd usage`. */
function question() {
  const { days, by } = here().fields;
  const count = Math.min(Math.max(parseInt(days, 10) || 30, 1), 400);
  const since = (Math.floor(now() / DAY) - count + 1) * DAY;
  const groups = (GROUPINGS.find(([value]) => value === by) ?? GROUPINGS[0])[0].split(",");
  return {
    days: Array.from({ length: count }, (_, index) =>
      new Date((since + index * DAY) * 1000).toISOString().slice(0, 10),
    ),
    groups,
    fields: { since, by: ["day", ...groups].join(), ...picked("search", "user") },
  };
}

export function usage(scope) {
  const [caption, bars, totals] = [h("figcaption"), chart(), h("div", h("p.empty.loading", "Loading…"))];
  const figure = h("figure.days", { hidden: true }, caption, bars);
  const resource = choice(scope, "Chart", "resource", [["cpus", "CPUs"]]);
  const save = h("a.button", { download: "usage.csv" }, "Download CSV");
  const load = async () => {
    const asked = question();
    save.href = url("usage.csv", asked.fields);
    return { ...asked, rows: (await get("usage", asked.fields)).usage };
  };
  const show = ({ days, groups, fields, rows }) => {
    const name = here().fields.resource || "cpus";
    const found = grouped(rows, groups, name);
    const names = resourceNames(Object.assign({ cpus: 0 }, ...found.map((it) => it.hours)));
    resource.offer(names.map((it) => [it, resourceTitle(it)]));
    figure.hidden = !found.length;
    if (!found.length) {
      const none =
        fields.search || fields.user ? "Nothing matches in this time." : "Nothing that you may view ran in this time.";
      return patch(totals, empty(none));
    }
    const [first, rest] = [found.slice(0, SERIES), found.slice(SERIES)];
    const series = [...first.map((it) => [it]), ...(rest.length ? [rest] : [])];
    const layers = series.map(([it], index) => [index < SERIES ? it.title : "all others", colorOf(index)]);
    const points = days.map((day) => ({
      day,
      values: series.map((all) => sum(all.map((it) => it.days.get(day) ?? 0))),
    }));
    const all = sum(found.map((it) => hoursOf(it.hours, name)));
    patch(caption, h("span", `${unitOf(name)} by day (UTC)`), muted(`${rounded(all)} in all`));
    bars.plot(points, { label: `${unitOf(name)} by day. The table below has the totals.`, layers, format: rounded });
    patch(
      totals,
      totalsTable(found.slice(0, MAX_ROWS), groups, names, name, all),
      found.length > MAX_ROWS && empty(`These are the largest of ${number(found.length)}. The CSV has them all.`),
    );
  };
  const fail = (error) => {
    figure.hidden = true;
    patch(totals, problem(error));
  };
  const box = h("div.panel", figure, totals);
  scope.onChange(scope.watch({ load, show, fail, box, seconds: 15 }));
  const tools = [
    finder(scope, "Search role or user"),
    choice(scope, "By", "by", GROUPINGS),
    choice(scope, "Period", "days", PERIODS),
    resource,
  ];
  return [
    heading("Usage", muted("What tasks were given, times how long they held it."), h("div.actions", save)),
    card("", tools, box),
  ];
}

const colorOf = (index) => (index < SERIES ? `series${index}` : "plain");

/** Adds up the days of each group, and puts those that used most of the resource `name` first. */
function grouped(rows, groups, name) {
  const byGroup = Map.groupBy(rows, (row) => JSON.stringify(groups.map((it) => row[it])));
  const found = [...byGroup].map(([id, days]) => {
    const hours = Object.create(null);
    for (const day of days) for (const [it, value] of Object.entries(day.hours)) hours[it] = (hours[it] ?? 0) + value;
    const title = groups.map((it) => days[0][it]).join(" · ");
    return { ...days[0], id, title, hours, days: new Map(days.map((it) => [it.day, hoursOf(it.hours, name)])) };
  });
  return found.sort((one, other) => hoursOf(other.hours, name) - hoursOf(one.hours, name));
}

function totalsTable(found, groups, names, charted, all) {
  const cells = {
    role: (row) => roleLink(row.role),
    user: ({ user }) => h("a.name", { href: changed({ user }), title: user }, user),
  };
  const swatch = (row) => h(`i.swatch.${colorOf(found.indexOf(row))}`);
  const part = (row) => hoursOf(row.hours, charted) / (all || 1);
  const columns = [
    ...groups.map((it, index) => [it === "role" ? "Role" : "User", (row) => [!index && swatch(row), cells[it](row)]]),
    ...names.map((it) => [
      unitOf(it),
      (row) => rounded(hoursOf(row.hours, it)),
      it === charted ? "right" : "right.wide",
    ]),
    ["Share", (row) => h("span.share", bar(part(row), 0, 1), percent(part(row))), "wide"],
  ];
  return table("Usage", columns, found);
}
