// What a task uses, against what it asked for.

import { chart } from "./chart.js";
import { h, patch } from "./dom.js";
import { amount, duration, number, percent, resourceTitle } from "./format.js";
import { bar, card, empty, facts, muted } from "./widgets.js";

const MAX_SAMPLES = 900;

/** The agent keeps no history, so the charts begin when the view opens. */
export function taskUse(scope, source) {
  const [summary, samples] = [h("div", h("p.empty.loading", "Loading…")), []];
  const charts = { cpus: chart(), mem: chart() };
  const figures = h(
    "div.charts.small",
    { hidden: true },
    Object.entries(charts).map(([name, it]) => h("figure", h("figcaption", h("span", resourceTitle(name))), it)),
  );
  const show = (use) => {
    const before = samples.at(-1);
    if (use.time && use.time !== before?.time) {
      const cpus = before && Math.max(0, (use.cpu_seconds - before.cpu_seconds) / (use.time - before.time));
      samples.push({ ...use, cpus: cpus && Number(cpus.toPrecision(2)) });
      samples.splice(0, samples.length - MAX_SAMPLES);
    }
    patch(summary, use.ended ? ofEnded(use) : use.time ? ofRunning(samples.at(-1)) : empty("It is not running yet."));
    figures.hidden = samples.length < 3;
    for (const [name, it] of figures.hidden ? [] : Object.entries(charts)) {
      const points = samples.slice(1).map((at) => ({ time: at.time, values: [at[name]], total: at.asked[name] }));
      const [label, format] = [`${resourceTitle(name)} in use over time`, (value) => amount(name, value)];
      it.plot(points, { label, format, layers: [["used", "used"]], totalTitle: "asked for" });
    }
  };
  const fail = (error) => {
    const isForgotten = error.status === 404 && error.message.startsWith("There is no task");
    patch(summary, isForgotten ? empty("The master has forgotten what this task asked for.") : source.fail(error));
  };
  const box = h("div.panel", summary, figures);
  const refresh = scope.watch({ load: async () => (await source.ask("task-use")).body, show, fail, box });
  return Object.assign(card("Use of resources", null, box), { refresh });
}

function ofRunning(use) {
  return [
    facts({
      CPUs: use.cpus === undefined ? muted("Measuring…") : against("cpus", use.cpus, use.asked),
      Memory: against("mem", use.mem, use.asked),
      Disk: use.disk !== null && against("disk", use.disk, use.asked),
      "CPU time": use.cpu_seconds < 60 ? `${number(use.cpu_seconds)} s` : duration(use.cpu_seconds),
      "Held back by its CPU limit": use.throttled_seconds >= 1 && `for ${duration(use.throttled_seconds)}`,
    }),
    use.is_shared && h("p.padded.muted", "These figures are of the task's executor, with all of its tasks."),
  ];
}

function ofEnded({ peak_memory: peak, asked }) {
  return facts({
    "Peak memory": peak ? against("mem", peak, asked) : muted("Its agent did not measure it."),
    CPUs: [number(asked.cpus), muted(" asked for. Their use is only measured while a task runs.")],
  });
}

function against(name, used, asked) {
  if (!asked[name]) return [amount(name, used), muted(" (it asked for none)")];
  const part = used / asked[name];
  return h(
    `span.meter${name !== "cpus" && part > 0.9 ? ".tight" : ""}`,
    h("span", amount(name, used), muted(` of ${amount(name, asked[name])} asked for, ${percent(part)}`)),
    bar(used, 0, asked[name]),
  );
}
