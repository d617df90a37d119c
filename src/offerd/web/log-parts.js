// Which parts of a file to hold, and the lines that they add up to. The master renders each part.

import { sum } from "./format.js";

const MAX_BYTES = 8 << 20;
const MAX_ROWS = 30_000;
const MAX_GAP_BYTES = 256 << 10; // A log that grows by more between two looks is not read through.
const REREAD_BYTES = 32 << 10; // A shorter part that ends inside a line is read again when the line goes on.
const UNFINISHED_BYTES = 1024; // A part leaves out an escape code that is half written.
const PARTS_AT_ONCE = 4;

export const isFull = (parts) =>
  parts.at(-1).end - parts[0].start >= MAX_BYTES || sum(parts.map((it) => it.rows.length)) >= MAX_ROWS;

/**
 * Returns what to hold next of the file at `held.path`: its `parts`, its `size`, and whether the parts are
 * `isBehind` its end. `wish` is what the reader asks for: "start", "earlier", "later", "end", "follow", or "stay".
 */
export async function advance(source, held, wish) {
  const { path } = held;
  const read = async (fields) => (await source.ask("sandbox/text", { path, ...fields })).body;
  const holding = (parts, size = parts.at(-1).size) => {
    const isBehind = ["start", "earlier", "later", "stay"].includes(wish) && size - parts.at(-1).end > UNFINISHED_BYTES;
    return { path, parts, size, isBehind };
  };
  if (wish === "start") return holding([await read({ offset: "0" })]);
  if (wish === "end" || !held.parts.length) return holding([await read({})]);

  const parts = [...held.parts];
  if (wish === "earlier") {
    while (isFull(parts) && parts.length > 1) parts.pop();
    for (let count = 0; count < PARTS_AT_ONCE && parts[0].start && !(count && isFull(parts)); count++) {
      parts.unshift(await read({ before: parts[0].start }));
    }
    return { ...holding(parts, held.size), isBehind: held.isBehind || parts.at(-1) !== held.parts.at(-1) };
  }

  const size = await source.sizeOf(path);
  const isReplaced = held.isReplaced || size < held.size;
  const isFarOff = size - parts.at(-1).end > MAX_GAP_BYTES;
  if (wish === "stay" && isReplaced) return { ...held, isReplaced, isBehind: true };
  if (isReplaced || (wish === "follow" && isFarOff)) return holding([await read({})]);
  if (wish === "stay" && (isFarOff || isFull(parts))) return holding(held.parts, size);
  if (size === held.size && !held.isBehind) return held;
  while (isFull(parts) && parts.length > 1) parts.shift();
  for (let count = 0; count <= PARTS_AT_ONCE && parts.at(-1).end < size; count++) {
    const { start, end, column } = parts.at(-1);
    const offset = column && end - start < REREAD_BYTES ? parts.pop().start : end;
    parts.push(await read({ offset: String(offset) }));
    if (parts.at(-1).end <= end) break;
  }
  return holding(parts, Math.max(size, parts.at(-1).size));
}

/** Each line has its `spans`, and a `key` that stays the same as parts come and go. */
export function linesOf(parts) {
  const lines = [];
  let [row, column] = [0, 0];
  for (const part of parts) {
    for (; row + part.top < 0; row++) lines.unshift({ key: `above ${lines.length}`, spans: [] });
    part.rows.forEach((spans, index) => {
      const line = (lines[row + part.top + index] ??= { key: `${part.start} ${part.top + index}`, spans: [] });
      const goesOn = part.top + index === 0 && part.appends && column > 0;
      if (spans) line.spans = goesOn ? [...shortened(line.spans, part.backspaces), ...spans] : spans;
    });
    [row, column] = [row + part.row, part.column];
  }
  while (lines.at(-1)?.spans.length === 0) lines.pop();
  return lines;
}

function shortened(spans, count) {
  const kept = [...spans];
  for (let left = count; left > 0 && kept.length;) {
    const last = kept.pop();
    if (last.text.length > left) kept.push({ ...last, text: last.text.slice(0, -left) });
    left -= last.text.length;
  }
  return kept;
}
