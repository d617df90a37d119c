// Every agent as a square, darker the fuller it is, and the holds on them. A canvas, since there may be many thousands.

import { get, now } from "./api.js";
import { h, patch } from "./dom.js";
import { amount, amounts, counted, percent, sum } from "./format.js";
import { here, href } from "./route.js";
import { addWork, requester } from "./waiting.js";
import {
  ago,
  badge,
  card,
  choice,
  empty,
  link,
  muted,
  picked,
  problem,
  resourceChoices,
  roleLink,
  table,
} from "./widgets.js";

const MAX_GROUPS = 200;
const MAX_HOLDS = 10;
const MAX_NAMED = 3; // The agents that are named for one hold.
const LARGE_GROUP = 600; // A group with more agents takes the whole width.
const LOST = ["disconnected", "unreachable", "recovering", "gone", "removed"];
// Pairs of the most agents, and the distance between their squares in pixels.
const PITCHES = [
  [60, 36],
  [300, 24],
  [1500, 16],
  [Infinity, 10],
];

export function agentMap(scope, none) {
  const [groups, held, tip] = [h("div.map"), h("div.holds"), h("div.tip", { hidden: true })];
  const probe = h("i", { hidden: true });
  const resource = choice(scope, "Color by", "resource", resourceChoices({}));
  const group = choice(scope, "Group by", "group", [["", "Nothing"]]);
  const colored = () => here().fields.resource ?? "cpus";
  let paintedWidth;
  const repaint = () => {
    // All is measured before anything is drawn, or the page would be laid out anew for each group.
    const [canvases, colors] = [[...groups.querySelectorAll("canvas")], palette(probe)];
    const widths = canvases.map((it) => it.parentElement.clientWidth);
    paintedWidth = groups.clientWidth;
    canvases.forEach((it, index) => paint(it, widths[index], colors));
  };

  const show = ({ columns, agents, attributes, resources, holds }) => {
    const cells = agents.map((row) => Object.fromEntries(columns.map((name, index) => [name, row[index]])));
    const byId = new Map(cells.map((cell) => [cell.id, cell]));
    for (const hold of holds) for (const id of hold.agents) if (byId.has(id)) byId.get(id).hold ??= hold;
    const parts = grouped(cells);
    const pitch = PITCHES.find(([most]) => cells.length <= most)[1];
    resource.offer(resourceChoices(resources));
    group.offer([["", "Nothing"], ...attributes.map((name) => [name, name])]);
    groups.classList.toggle("grouped", parts.length > 1);
    patch(groups, parts.length ? parts.map(figure) : empty(none()));
    patch(held, holds.length > 0 && holdTable(holds, (id) => byId.get(id)?.hostname));
    groups
      .querySelectorAll("canvas")
      .forEach((canvas, index) => Object.assign(canvas, { cells: parts[index][1], pitch }));
    repaint();
  };
  groups.onpointermove = (event) => {
    const cell = cellAt(event);
    tip.hidden = !cell;
    event.target.classList.toggle("pointing", Boolean(cell));
    if (!cell) return;
    const [used, offered, total] = [cell.used, cell.offered, cell.total].map((value) => amount(colored(), value));
    patch(
      tip,
      h("strong", cell.hostname || cell.id),
      h("div", badge(cell.state)),
      cell.total > 0 && `${used} of ${total} ${colored()} used, ${offered} offered`,
      cell.hold && h("div.request", "Held for", holder(cell.hold), expectedStart(cell.hold)),
    );
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  groups.onpointerleave = () => (tip.hidden = true);
  groups.onclick = (event) => cellAt(event) && (location.hash = href("agent", { id: cellAt(event).id }));

  const fit = () => groups.clientWidth === paintedWidth || requestAnimationFrame(repaint);
  const observers = [new ResizeObserver(fit), new MutationObserver(repaint)];
  observers[0].observe(groups);
  observers[1].observe(document.documentElement, { attributeFilter: ["style"] }); // A change of theme shows there.
  scope.signal.addEventListener("abort", () => observers.forEach((it) => it.disconnect()));
  const load = async () => {
    const answer = await get("agent-map", picked("search", "user", "state", "resource", "group"));
    await addWork(answer.holds);
    return answer;
  };
  const fail = (error) => [patch(groups, problem(error)), patch(held)];
  scope.onChange(scope.watch({ load, show, fail, box: groups, seconds: 3 }));

  const key = h(
    "ul.legend",
    h("li", "Empty", h("i.swatch.ramp"), "Full"),
    h("li", h("i.swatch.held"), "Held for a waiting job"),
    h("li", h("i.swatch.warn"), "Out of service"),
    h("li", h("i.swatch.bad"), "Not connected"),
  );
  return card("Map", [key, resource, group], groups, held, tip, probe);
}

const holder = (hold) => (hold.framework_id ? requester(hold) : muted("work that you may not view"));

function expectedStart({ expected_start: start }) {
  if (start === undefined) return muted("–");
  if (start === null) return muted("start not known yet");
  return start - now() < 2 ? "starts at any moment" : h("span", "starts ", ago(start));
}

/** What is held for waiting requests. With `hostnameOf`, it names the agents of each. */
export function holdTable(holds, hostnameOf) {
  const agents = ({ agents: ids }) =>
    h(
      "span.links",
      ids.slice(0, MAX_NAMED).map((id) => link("agent", { id }, hostnameOf(id) ?? id)),
      ids.length > MAX_NAMED && muted(`and ${ids.length - MAX_NAMED} more`),
    );
  const columns = [
    ["Held for", (hold) => h("span.request", holder(hold))],
    ["Role", (hold) => hold.role && roleLink(hold.role), "wide"],
    hostnameOf && ["Agents", agents, "wide"],
    ["Resources", (hold) => hold.resources && amounts(hold.resources), "wide"],
    ["Expected start", expectedStart, "right"],
  ];
  const more = h("a", { href: href("waiting") }, counted(holds.length - MAX_HOLDS, "more request"));
  return [table("Holds", columns, holds.slice(0, MAX_HOLDS)), holds.length > MAX_HOLDS && h("p.footnote", more)];
}

/** Returns pairs of a title and its agents. The groups past `MAX_GROUPS` are merged into one. */
function grouped(cells) {
  const attribute = here().fields.group;
  const parts = [...Map.groupBy(cells, (cell) => (attribute ? (cell.group ?? `No ${attribute}`) : "All"))];
  parts.sort(([one], [other]) => one.localeCompare(other, "en", { numeric: true }));
  const rest = parts.splice(MAX_GROUPS);
  return rest.length ? [...parts, [`${rest.length} more`, rest.flatMap(([, members]) => members)]] : parts;
}

function figure([title, cells]) {
  const total = sum(cells.map((cell) => cell.total));
  const lost = cells.filter((cell) => LOST.includes(cell.state)).length;
  const summary = [
    counted(cells.length, "agent"),
    total && `${percent(sum(cells.map((cell) => cell.used)) / total)} used`,
    lost && `${lost} not connected`,
  ]
    .filter(Boolean)
    .join(", ");
  const label = `${title}: ${summary}. The list below has each agent.`;
  return h(
    cells.length > LARGE_GROUP ? "figure.large" : "figure",
    h("figcaption", h("span", title), muted(summary)),
    h("canvas", { role: "img", "aria-label": label }),
  );
}

function paint(canvas, width, colors) {
  const { cells, pitch } = canvas;
  canvas.across = Math.max(1, Math.floor(width / pitch));
  const height = Math.ceil(cells.length / canvas.across) * pitch;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const [pen, side] = [canvas.getContext("2d"), pitch - Math.ceil(pitch / 9)];
  pen.scale(devicePixelRatio, devicePixelRatio);
  cells.forEach((cell, index) => {
    const [left, top] = [(index % canvas.across) * pitch, Math.floor(index / canvas.across) * pitch];
    const square = (color, alpha) => {
      Object.assign(pen, { fillStyle: color, globalAlpha: alpha });
      pen.beginPath();
      pen.roundRect(left, top, side, side, Math.floor(pitch / 12) * 2); // Thousands of round corners are slow.
      pen.fill();
    };
    const isCutOff = LOST.includes(cell.state);
    square(isCutOff ? colors.bad : cell.state === "active" ? colors.track : colors.offered, 1);
    if (cell.state === "active" && cell.used) square(colors.used, 0.1 + 0.9 * Math.min(1, cell.used / cell.total));
    if (!cell.hold) return;
    const line = Math.max(1.5, pitch / 12);
    Object.assign(pen, { strokeStyle: colors.text, globalAlpha: 1, lineWidth: line });
    pen.strokeRect(left + line / 2, top + line / 2, side - line, side - line);
  });
}

/** A canvas does not understand the style sheet's variables, so each is read as a color of the element. */
function palette(element) {
  const read = (name) => {
    element.style.color = `var(--${name})`;
    return [name, getComputedStyle(element).color];
  };
  return Object.fromEntries(["used", "track", "offered", "bad", "text"].map(read));
}

function cellAt({ target: { cells, pitch, across }, offsetX, offsetY }) {
  const column = Math.floor(offsetX / pitch);
  return column < across ? cells[Math.floor(offsetY / pitch) * across + column] : undefined;
}
