// Stacked areas or bars, drawn by Chart.js.

import { h } from "./dom.js";
import { clock, sum } from "./format.js";

const MIN_SECONDS = 60;
const TIME_FORMATS = { millisecond: "HH:mm:ss", second: "HH:mm:ss", minute: "HH:mm", hour: "HH:mm" };

let loading; // The library is large, so only a view that has a chart loads it.

export const loadCharts = () => (loading ??= import("./Chart.bundle.js").catch(() => (loading = null)));

const redrawAll = () => document.querySelectorAll(".chart").forEach((it) => it.redraw?.());
new MutationObserver(redrawAll).observe(document.documentElement, { attributes: true }); // The theme may have changed.

/**
 * Returns a chart, which `plot(points, options)` draws. `layers` are pairs of a title and a class that sets `--tone`.
 * A point has `values`, one for each layer, and a `time` for areas or a `day` for bars. Its `total` is a dotted line.
 */
export function chart() {
  const canvas = h("canvas", { role: "img" });
  const box = h("div.chart", canvas);
  let drawn;
  box.plot = async (points, options) => {
    canvas.setAttribute("aria-label", options.label);
    box.redraw = () => box.plot(points, options);
    await loadCharts();
    if (!globalThis.Chart || !box.isConnected) return;
    const config = configOf(box, points, options);
    if (drawn?.canvas) return Object.assign(drawn, { data: config.data, options: config.options }).update();
    for (const it of Object.values(Chart.instances)) if (!it.canvas.isConnected) it.destroy();
    drawn = new Chart(canvas, config);
  };
  return box;
}

function configOf(box, points, { layers, format, precision, totalTitle = "in all" }) {
  const hasBars = "day" in points[0];
  const tone = (kind, alpha) => colorOf(box, kind, alpha);
  const series = (label, value) => ({
    label,
    data: points.map((it) => ({ x: it.day ?? it.time * 1000, y: value(it) })),
  });
  const datasets = layers.map(([title, kind], index) => ({
    ...series(title, (it) => it.values[index]),
    stack: "layers",
    fill: index ? "-1" : "origin",
    borderWidth: hasBars || index ? 0 : 1.75,
    borderColor: tone(kind, 1),
    backgroundColor: tone(kind, hasBars ? 1 : index ? 0.45 : 0.22),
    maxBarThickness: 56,
  }));
  // With a total, the axis ends there, since a round number of megabytes is no round number of gigabytes.
  const ceiling = points.some((it) => it.total) && Math.max(...points.flatMap((it) => [it.total ?? 0, sum(it.values)]));
  if (ceiling) {
    const line = { stack: "total", clip: false, borderWidth: 1.25, borderDash: [2, 3], borderColor: tone("plain", 1) };
    datasets.push({ ...series(totalTitle, (it) => it.total), ...line });
  }
  const ticks = { color: tone("plain", 1), font: { size: 11 }, maxRotation: 0, autoSkipPadding: 24 };
  const times = {
    type: "time",
    suggestedMin: (points.at(-1).time - MIN_SECONDS) * 1000,
    time: { displayFormats: TIME_FORMATS },
  };
  return {
    type: hasBars ? "bar" : "line",
    data: { labels: hasBars ? points.map((it) => it.day) : [], datasets },
    options: {
      animation: false,
      maintainAspectRatio: false,
      ...(!hasBars && { parsing: false, normalized: true }), // The points are numbers, and in order.
      interaction: { mode: "index", intersect: false },
      elements: { point: { radius: 0 } },
      scales: {
        x: { ...(hasBars ? { stacked: true } : times), ticks, grid: { display: false } },
        y: {
          stacked: true,
          beginAtZero: true,
          max: ceiling || undefined,
          border: { display: false },
          grid: { color: tone("plain", 0.2) },
          ticks: {
            ...ticks,
            autoSkipPadding: 4,
            maxTicksLimit: 5,
            precision,
            count: ceiling ? 3 : undefined,
            callback: (value) => format(value),
          },
        },
      },
      plugins: {
        legend: { display: false },
        tooltip: {
          filter: (it) => !hasBars || it.raw.y > 0,
          callbacks: {
            title: ([it]) => it && (hasBars ? it.raw.x : clock(it.raw.x / 1000)),
            label: (it) => `${format(it.raw.y)} ${it.dataset.label}`,
          },
        },
      },
    },
  };
}

/** The class's color in the present theme. A canvas knows no CSS variables. */
function colorOf(box, kind, alpha) {
  const probe = box.querySelector(`i.${kind}`) ?? box.appendChild(h(`i.${kind}`, { hidden: true }));
  return getComputedStyle(probe).color.replace(")", `, ${alpha})`);
}
