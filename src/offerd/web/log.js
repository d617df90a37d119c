// One file of a task, as a terminal would show it. It follows the file's end, and holds still while it is being read.

import { h, patch } from "./dom.js";
import { bytes } from "./format.js";
import { advance, isFull, linesOf } from "./log-parts.js";
import { logSearch } from "./log-search.js";
import { change, changed, here } from "./route.js";
import { card, empty, muted } from "./widgets.js";

const LOGS = ["stdout", "stderr"];
const MIN_LINES = 200; // Earlier parts are read until there are so many, since a progress bar fills parts with one line.

export const shownFile = () => here().fields.file ?? "stdout";

export function log(scope, source) {
  const text = h("div.terminal", { tabindex: 0, role: "region", "aria-label": "The file's text" });
  const [notice, footer, tabs] = [h("div"), h("div.pager"), h("nav.tabs", { "aria-label": "Logs" })];
  const body = h("div.panel", notice, text, footer);
  const [drawLines, search] = [lineDrawer(text), logSearch(scope, text, () => readOn())];
  let [held, asked] = [];
  let isSought = "file" in here().fields; // An address that names a file scrolls to the card, once that has loaded.

  const isFollowing = () =>
    text.scrollHeight - text.scrollTop - text.clientHeight < 4 &&
    !(held.isBehind || search.isActive() || hasSelection(text));
  const ask = (wish) => {
    if (wish === "start" || wish === "end") search.clear();
    asked = wish;
    refresh();
  };
  const readOn = () => {
    const isWanted = search.isActive() || (text.childElementCount < MIN_LINES && !text.hidden);
    if (isWanted && held.parts[0]?.start && !isFull(held.parts)) ask("earlier");
  };
  const clear = (message) => {
    [held, asked, text.hidden, footer.hidden] = [{ path: shownFile(), parts: [] }, null, true, true];
    drawLines([]);
    search.update();
    patch(notice, message);
  };
  const drawFooter = () => {
    if (!held.parts.length) return;
    const button = (title, wish, isUseful) =>
      h(
        "button.button",
        { type: "button", "aria-disabled": !isUseful && "true", onclick: () => isUseful && ask(wish) },
        title,
      );
    const hasEarlier = held.parts[0].start > 0;
    patch(
      footer,
      muted(extent(held)),
      button("Start", "start", true),
      button("Show earlier", "earlier", hasEarlier),
      button("Show later", "later", held.isBehind),
      button(isFollowing() ? "Following" : "Follow", "end", !isFollowing()),
    );
  };
  const load = async () => {
    const wish = asked ?? (isFollowing() ? "follow" : "stay");
    return { wish, next: await advance(source, held, wish) };
  };
  const show = ({ wish, next }) => {
    const wasFollowing = isFollowing();
    if (wish === "follow" && !wasFollowing) return; // The reader has begun to read meanwhile.
    const hasChanged = next.parts !== held.parts;
    [held, asked] = [next, null];
    if (!text.hidden) patch(notice);
    if (hasChanged) {
      const isBinary = !LOGS.includes(held.path) && held.parts.every((it) => it.is_binary);
      const lines = isBinary ? [] : linesOf(held.parts);
      const nothing = isBinary
        ? "This is not text. Download it to open it."
        : held.size
          ? "There is no text here."
          : "This file is empty so far.";
      patch(notice, !lines.length && empty(nothing));
      [text.hidden, footer.hidden] = [!lines.length, isBinary || !held.size];
      drawLines(lines);
      if (wish === "start") text.scrollTop = 0;
      else if (wish === "end" || wasFollowing) text.scrollTop = text.scrollHeight;
      search.update();
    }
    drawFooter();
    reveal();
    if (hasChanged) queueMicrotask(readOn); // Only once the watch is done with this answer.
  };
  const fail = (error) => {
    if (error.message.endsWith("Cannot read a directory."))
      change({ folder: held.path, files: "", file: "", search: "" });
    else if (error.status >= 500 && held.parts.length) patch(notice, source.fail(error));
    else clear(source.fail(error));
    reveal();
  };
  const reveal = () => {
    if (isSought) box.scrollIntoView({ block: "nearest" });
    isSought = false;
  };
  const open = () => {
    const tab = (path) =>
      h("a.name", { href: changed({ file: path }), title: path, "aria-current": path === shownFile() && "true" }, path);
    patch(tabs, [...new Set([...LOGS, shownFile()])].map(tab));
    if (held?.path === shownFile()) return false;
    clear(h("p.empty.loading", "Loading…"));
    return true;
  };

  open();
  const refresh = scope.watch({ load, show, fail, box: body, seconds: 1 });
  const box = card("Log", [search.controls, tabs], body);
  scope.onChange(() => {
    if (!open()) return;
    refresh();
    isSought = true;
  });
  text.onscroll = drawFooter;
  text.onkeydown = (event) => {
    if (event.key !== "a" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    getSelection().selectAllChildren(text);
  };
  return Object.assign(box, { refresh });
}

function hasSelection(element) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(element, true);
}

function extent({ parts, size, isBehind, isReplaced }) {
  const [start, end] = [parts[0].start, parts.at(-1).end];
  if (isReplaced) return "The file has been cut short or rotated since this was read.";
  if (isBehind) return `From ${bytes(start)} to ${bytes(end)} of ${bytes(size)}`;
  return start ? `The last ${bytes(size - start)} of ${bytes(size)}` : bytes(size);
}

/** Returns a function that draws lines. Those that remain keep their elements, and their place on the screen. */
function lineDrawer(text) {
  let drawn = new Map();
  return (lines) => {
    const anchor = lines.map((it) => drawn.get(it.key)).find(Boolean)?.element;
    const place = anchor && anchor.offsetTop - text.scrollTop;
    const wanted = new Map(
      lines.map((it) => [it.key, drawn.get(it.key) ?? { element: document.createElement("div") }]),
    );
    for (const [key, { element }] of drawn) if (!wanted.has(key)) element.remove();
    let next = text.firstChild;
    for (const { key, spans } of lines) {
      const line = wanted.get(key);
      if (line.spans !== spans) patch(line.element, spans.map(styled), "\n");
      line.spans = spans;
      if (line.element === next) next = next.nextSibling;
      else text.insertBefore(line.element, next);
    }
    drawn = wanted;
    if (anchor && anchor.offsetTop - text.scrollTop !== place) text.scrollTop = anchor.offsetTop - place;
  };
}

function styled({ text, fonts = [], color, background }) {
  if (!(fonts.length || color || background)) return text;
  const kinds = [...fonts, color && "colored", background && "filled"].filter(Boolean);
  return h(`span.${kinds.join(".")}`, { style: { "--color": color ?? "", "--fill": background ?? "" } }, text);
}
