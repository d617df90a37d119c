// Finding text in the lines of a log.

import { h, patch } from "./dom.js";
import { number } from "./format.js";

const MAX_MATCHES = 2000;
const CONTEXT = 60; // So many letters on each side of a match are read out with it.

/** Searches the children of `text`. Call `update` when they change. `onSearch` is called for each new search. */
export function logSearch(scope, text, onSearch) {
  const label = "Find in the log";
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, "aria-keyshortcuts": "/" });
  const status = h("span.muted", { role: "status" });
  const stepper = (title, sign, by) =>
    h("button", { type: "button", title, "aria-label": title, onclick: () => step(by) }, sign);
  const steppers = h("span.steppers", stepper("Previous match", "↑", -1), stepper("Next match", "↓", 1));
  let [matches, current] = [[], undefined];

  const draw = () => {
    const index = matches.indexOf(current);
    const total = `${number(matches.length)}${matches.length === MAX_MATCHES ? "+" : ""}`;
    const context = current?.line.textContent.slice(Math.max(0, current.start - CONTEXT), current.end + CONTEXT);
    patch(
      status,
      input.value && (current ? [`${number(index + 1)} of ${total}`, h("span.spoken", context)] : "No match"),
    );
    steppers.hidden = !input.value;
    highlight("match", matches);
    highlight("current", current ? [current] : []);
  };
  const reveal = () => {
    if (!current) return;
    const below = rangeOf(current).getBoundingClientRect().top - text.getBoundingClientRect().top;
    text.scrollTop += below - text.clientHeight / 2;
  };
  const update = () => {
    const before = current;
    matches = input.value ? find(text, input.value) : [];
    current = matches.find((it) => it.line === before?.line && it.start === before.start) ?? matches.at(-1);
    draw();
    if (!before) reveal();
  };
  const step = (by) => {
    current = matches.at((matches.indexOf(current) + by) % matches.length);
    draw();
    reveal();
  };
  const clear = () => {
    input.value = "";
    update();
  };
  input.oninput = () => {
    current = undefined;
    update();
    onSearch();
  };
  input.onkeydown = (event) => {
    if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
  };
  scope.signal.addEventListener("abort", clear);
  return {
    controls: h("span.choice.finding", input, status, steppers),
    isActive: () => Boolean(input.value),
    update,
    clear,
  };
}

/** The last matches, in any letter case. */
function find(text, wanted) {
  const pattern = new RegExp(wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  const found = [];
  for (let line = text.lastChild; line && found.length < MAX_MATCHES; line = line.previousSibling) {
    const inLine = [...line.textContent.matchAll(pattern)].slice(found.length - MAX_MATCHES).reverse();
    found.push(...inLine.map((it) => ({ line, start: it.index, end: it.index + it[0].length })));
  }
  return found.reverse();
}

function rangeOf({ line, start, end }) {
  const [range, nodes] = [new Range(), document.createTreeWalker(line, NodeFilter.SHOW_TEXT)];
  for (let passed = 0, node; passed < end && (node = nodes.nextNode()); passed += node.length) {
    if (passed <= start) range.setStart(node, Math.min(start - passed, node.length));
    range.setEnd(node, Math.min(end - passed, node.length));
  }
  return range;
}

function highlight(name, matches) {
  CSS.highlights?.set(name, new Highlight(...matches.map(rangeOf)));
}
