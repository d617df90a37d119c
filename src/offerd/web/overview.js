// The first page: counts, use over time, and what waits.

import { lostAgents } from "./agents.js";
import { connection, get } from "./api.js";
import { chart, loadCharts } from "./chart.js";
import { h, patch } from "./dom.js";
import { amount, counted, duration, number, own, percent, resourceNames, resourceTitle, sum } from "./format.js";
import { QUOTA_MARKS, roleSummary } from "./roles.js";
import { href } from "./route.js";
import { requestSummary } from "./waiting.js";
import { card, choice, heading, legend, muted, panel, picked, problem, tally } from "./widgets.js";

const SPANS = [
  ["3600", "Last hour"],
  ["300", "Last 5 minutes"],
  ["21600", "Last 6 hours"],
  ["86400", "Last day"],
];
const LAYERS = [
  ["used", "used"],
  ["offered", "offered"],
];

export function overview(scope) {
  const about = muted();
  let cluster, work;
  const summary = () => [nextStep(cluster), tiles(cluster, work)];
  const draw = (answer) => {
    cluster = answer;
    patch(
      about,
      `offerd ${cluster.version} on ${cluster.hostname}, leading for ${duration(cluster.time - cluster.elected)}`,
    );
    return summary();
  };
  const counts = panel(scope, () => get("overview"), draw);
  // The jobs framework may be slow or absent, so the other counts do not wait for it.
  const showWork = (answer) => {
    work = answer;
    if (counts.querySelector(".tiles")) patch(counts, summary());
  };
  scope.watch({ load: countWork, show: showWork, fail: () => showWork(undefined), seconds: 5 });
  const more = (view, text) => h("a", { href: href(view) }, text);
  return [
    heading("Overview", about),
    counts,
    lostAgents(scope, 3),
    card(
      "Use over time",
      [legend({ Used: "used", Offered: "offered", Total: "total" }), choice(scope, "Show", "seconds", SPANS)],
      charts(scope),
    ),
    h(
      "div.columns",
      card("Busiest roles", [legend(QUOTA_MARKS), more("roles", "All roles")], roleSummary(scope)),
      card("Waiting", more("waiting", "All that waits"), requestSummary(scope, 3)),
    ),
  ];
}

/** How many jobs and services there are in each state. */
async function countWork() {
  const [{ states: jobs }, all] = await Promise.all([get("jobs", { limit: 1 }), get("jobs/services")]);
  const byState = [...Map.groupBy(all, (it) => it.state)].map(([state, found]) => [state, found.length]);
  return { jobs, services: all.length > 0 && Object.fromEntries(byState) };
}

/** What to do with a cluster that has no agent yet, or no work. */
function nextStep({ agents, frameworks }) {
  const step = (text, command) => h("li", text, " ", h("code", command));
  const master = `--master ${location.host}`;
  if (!sum(Object.values(agents))) {
    const steps = step("On each machine that is to run tasks:", `offerd agent ${master} --work_dir /var/lib/offerd`);
    return card("Next: add an agent", null, h("ul.steps", steps));
  }
  const steps = [
    step("Run a command and see its output:", `offerd run ${master} -- echo hello`),
    step("Queue a job:", `offerd submit ${master} --count 4 -- sleep 60`),
  ];
  return (
    !agents.recovering && !sum(Object.values(frameworks)) && card("Next: run something", null, h("ul.steps", steps))
  );
}

function tiles({ agents, frameworks, tasks, offers, offered, requests }, { jobs, services } = {}) {
  const tile = (view, title, count = 0, notes, otherwise) => {
    const isPartial = agents.recovering > 0 && !["agents", "jobs", "services"].includes(view);
    return h(
      "a.tile",
      { href: href(view) },
      muted(title),
      h("strong", isPartial ? (count ? `${number(count)} or more` : "–") : number(count)),
      h("span.notes", isPartial ? "Some agents have yet to report" : notes.length ? notes : otherwise),
    );
  };
  return h(
    "div.tiles",
    tile(
      "agents",
      "Active agents",
      agents.active,
      tally(agents, "active"),
      agents.active ? "All are well" : "None has joined yet",
    ),
    tile(
      "frameworks",
      "Active frameworks",
      frameworks.active,
      tally(frameworks, "active"),
      sum(Object.values(frameworks)) ? "All are connected" : "None has subscribed yet",
    ),
    jobs &&
      tile("jobs", "Running jobs", jobs.running, tally({ waiting: jobs.waiting, failed: jobs.failed }), "None waits"),
    services && tile("services", "Running services", services.running, tally(services, "running"), "All are healthy"),
    tile("tasks", "Running tasks", tasks.TASK_RUNNING, tally(tasks, "TASK_RUNNING"), "None has ended"),
    tile("offers", "Open offers", offers, [], offers ? `${counted(offered.cpus ?? 0, "CPU")} in all` : "None is open"),
    tile("waiting", "Waiting requests", requests, [], requests ? "See why" : "Nothing waits"),
  );
}

function charts(scope) {
  const [box, drawn] = [h("div.charts"), new Map()];
  const figure = (name, title, summary) => {
    if (!drawn.has(name)) drawn.set(name, h("figure", h("figcaption"), chart()));
    patch(drawn.get(name).firstChild, h("span", title), !connection.viewer.recovering && summary);
    return drawn.get(name);
  };
  const ofResource = (samples, name) => {
    const points = samples.map(({ time, resources }) => {
      const [used, offered, total] = own(resources, name) ?? [0, 0, 0];
      return { time, values: [used, offered], total };
    });
    const {
      values: [used],
      total,
    } = points.at(-1);
    const [title, format] = [resourceTitle(name), (value) => amount(name, value)];
    const shown = figure(`of ${name}`, title, [
      h("strong", percent(used / total)),
      muted(`${format(used)} of ${format(total)}`),
    ]);
    shown.lastChild.plot(points, { label: `${title} in use over time`, layers: LAYERS, format });
    return shown;
  };
  const ofTasks = (samples) => {
    const shown = figure("tasks", "Tasks", h("strong", number(samples.at(-1).tasks)));
    const points = samples.map(({ time, tasks }) => ({ time, values: [tasks] }));
    const layers = [["tasks", "good"]];
    shown.lastChild.plot(points, { label: "Tasks over time", layers, format: number, precision: 0 });
    return shown;
  };
  const show = ({ samples }) => {
    const figures = [
      ...resourceNames(samples.at(-1).resources).map((name) => ofResource(samples, name)),
      ofTasks(samples),
    ];
    if (figures.length !== box.children.length || figures.some((it, index) => it !== box.children[index]))
      box.replaceChildren(...figures);
  };
  const load = async () => (await Promise.all([get("history", picked("seconds")), loadCharts()]))[0];
  scope.onChange(scope.watch({ load, show, box, fail: (error) => box.replaceChildren(problem(error)) }));
  return box;
}
