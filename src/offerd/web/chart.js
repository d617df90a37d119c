// Stacked areas over time.

import { h, patch } from "./dom.js";
import { clock, sum } from "./format.js";

const TIME_TICKS = 4;
const MIN_SECONDS = 60;

/**
 * Returns a chart, which `plot(points, options)` draws. A point is a time and a value for each of `layers`, which are
 * pairs of a title and a class. `top` gives the height of a point that has one, such as the cluster's total.
 */
export function chart() {
  const [drawing, cursor] = [h("div.drawing"), h("div.cursor", { hidden: true })];
  const box = h("div.chart", drawing, cursor);
  let pointAt = () => {};
  box.onpointermove = ({ clientX }) => {
    const { left, width } = box.getBoundingClientRect();
    pointAt((clientX - left) / width);
  };
  box.onpointerleave = () => (cursor.hidden = true);
  box.plot = (points, { label, layers, format }) => {
    const end = points.at(-1).time;
    const start = Math.min(points[0].time, end - MIN_SECONDS);
    const most =
      Math.max(...points.map((it) => it.total ?? 0)) || roundUp(Math.max(...points.map((it) => it.values[0])));
    const x = (time) => (100 * (time - start)) / (end - start);
    const line = (height) =>
      points.map((it) => `${x(it.time).toFixed(2)},${(100 - (100 * height(it)) / most).toFixed(2)}`);
    const stacked = (count) => line((it) => sum(it.values.slice(0, count)));
    const areas = layers.map(([, kind], index) => [
      h(`path.area.${kind}`, { d: `M${stacked(index + 1).join("L")}L${stacked(index).reverse().join("L")}Z` }),
      index === 0 && h(`path.edge.${kind}`, { d: `M${stacked(1).join("L")}` }),
    ]);
    const ceiling =
      points[0].total !== undefined && h("path.edge.total", { d: `M${line((it) => it.total).join("L")}` });
    const times = Array.from({ length: TIME_TICKS }, (_, index) => start + ((end - start) * index) / (TIME_TICKS - 1));
    patch(
      drawing,
      h(
        "div.levels",
        { "aria-hidden": "true" },
        [most, most / 2, 0].map((level) => h("span", h("span", format(level)))),
      ),
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
        areas,
        ceiling,
      ),
      h(
        "div.times",
        { "aria-hidden": "true" },
        times.map((time) => h("span", clock(time, end - start < 600))),
      ),
    );
    pointAt = (part) => {
      const distance = (point) => Math.abs(x(point.time) - 100 * part);
      const point = points.reduce((best, it) => (distance(it) < distance(best) ? it : best));
      const values = layers.map(([title, kind], index) =>
        h("div", h(`i.swatch.${kind}`), `${format(point.values[index])} ${title}`),
      );
      patch(cursor, h(`div.tip.${part > 0.5 ? "before" : "after"}`, h("strong", clock(point.time)), values));
      cursor.style.left = `${x(point.time)}%`;
      cursor.hidden = false;
    };
  };
  return box;
}

/** Rounds up to a number whose half is round too, for the middle tick. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((it) => it * unit).find((it) => it >= value);
}
