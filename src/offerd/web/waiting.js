// Requests that wait, and why a framework or a role gets no more.

import { get, now } from "./api.js";
import { h, patch } from "./dom.js";
import { amounts, clock, counted, duration, number, words } from "./format.js";
import { href } from "./route.js";
import {
  card,
  chips,
  empty,
  filters,
  finder,
  frameworkLink,
  heading,
  link,
  list,
  muted,
  panel,
  picked,
  problem,
  roleLink,
} from "./widgets.js";

const NEVER_FITS = ["no_agents", "no_match", "too_large", "too_many"];
const OF_QUOTA = ["limit", "guarantee"];
const TITLES = {
  gathering: "next in line",
  refused: "declines",
  idle: "declines",
  set_aside: "held for others",
  nothing_aside: "no hold",
  held_in_offers: "offered to others",
  has_offers: "does not answer",
  no_end: "no end in sight",
  in_use: "cluster is full",
  behind: "others come first",
  queued: "others come first",
  suppressed: "asks for nothing",
};
const NONE = "Nothing waits for resources, and no framework only declines.";
const JOBS_PREFIX = "jobs-x"; // The IDs of the jobs framework's own frameworks start so.
const MAX_NAMED = 100;

export function waiting(scope) {
  const fields = () => picked("framework", "role", "search", "user");
  const none = () => (Object.values(fields()).some(Boolean) ? "Nothing that waits matches." : NONE);
  return [
    heading("Waiting", muted("What waits for resources, the longest first, and why.")),
    card(
      "",
      [finder(scope, "Search job, framework or role"), filters(scope, "framework", "role")],
      requestList(scope, { fields, none, size: 20 }),
      h(
        "p.footnote",
        "Jobs that wait for another job, for a retry or behind these are under ",
        h("a", { href: href("jobs", { state: "waiting" }) }, "Jobs"),
        ".",
      ),
    ),
  ];
}

/** The job or service that is next in each request of the jobs framework. None while that does not answer. */
const queuedWork = () =>
  get("jobs/requests").then(
    ({ items }) => items,
    () => [],
  );

/** Gives each row that stands for a request of the jobs framework its job or service, as `work`. */
export async function addWork(rows, nameOf = (row) => row.request, known = undefined) {
  const ofJobs = rows.filter((row) => row.framework_id?.startsWith(JOBS_PREFIX));
  if (!ofJobs.length) return;
  const works = new Map((known ?? (await queuedWork())).map((it) => [`${it.framework_id} ${it.request}`, it]));
  for (const row of ofJobs) row.work = works.get(`${row.framework_id} ${nameOf(row)}`);
}

/** Whose request it is: a job, a service or else a framework. */
export function requester({ work, ...row }, name = row.request) {
  if (!work) return [frameworkLink(row), name && h("span.name", name)];
  const others = work.others > 0 && muted(`and ${number(work.others)} more like it`);
  return [
    link(work.kind, { id: work.id }, work.name),
    muted(work.kind === "job" ? `job ${work.id}` : "service"),
    others,
  ];
}

/** The master does not know jobs by name, so it is told which requests a search finds by theirs. */
async function loadRequests(fields) {
  const text = fields.search?.trim().toLowerCase();
  const known = text ? await queuedWork() : undefined;
  const found = known?.filter((it) => it.id === text || it.name.toLowerCase().includes(text)).slice(0, MAX_NAMED);
  const answer = await get("requests", { ...fields, named: found?.map((it) => it.request).join() });
  await addWork(answer.requests, (row) => row.name, known);
  return answer;
}

function wishes(request) {
  const terms = [
    request.together && "all at once",
    request.time_limit && `at most ${duration(request.time_limit)}`,
    request.priority && `priority ${request.priority}`,
    request.preemptible && "preemptible",
    ...request.constraints,
  ];
  return h(
    "div.request",
    muted(`Asks for ${counted(request.missing, "task")} of ${amounts(request.resources)}`),
    chips(terms.filter(Boolean)),
  );
}

/** A brief item has only the deciding reason, and for a framework that only declines also how often it did. */
function item(request, isBrief) {
  const causes = request.reasons.filter(({ code }) => code !== "waiting");
  return h(
    "li",
    h("div.request", requester(request, request.name), muted("in ", roleLink(request.role))),
    reasons(causes.filter(({ code }, index) => !isBrief || !index || code === "refused")),
    !isBrief && request.resources && wishes(request),
  );
}

const items = (rows, isBrief) =>
  h(
    "ul.requests",
    rows.map((row) => item(row, isBrief)),
  );

export function requestList(scope, { fields, size, none = "Nothing waits." }) {
  const draw = (rows) => items(rows, false);
  return list(scope, "requests", { fields, size, none, draw, key: "requests", load: loadRequests, seconds: 3 });
}

/** The few requests that have waited longest. */
export function requestSummary(scope, limit) {
  const draw = ({ total, requests }) => (total ? items(requests, true) : empty("Nothing waits."));
  return panel(scope, () => loadRequests({ limit }), draw, { seconds: 3 });
}

/** Says why the framework or role `name()` gets no more. The master scans every agent, so this waits for a click. */
export function whyCard(scope, name) {
  const [answer, asked] = [h("div", { "aria-live": "polite" }), muted()];
  const explain = async () => {
    try {
      const { subjects } = await get("why", { name: name() });
      const found = subjects.filter((it) => it.id === name() || it.kind === "role").flatMap((it) => it.reasons);
      patch(answer, h("div.padded", reasons(found, true)));
      patch(asked, `As of ${clock(now())}`);
    } catch (error) {
      patch(answer, problem(error));
    }
  };
  const box = card("Why no more?", [asked, h("button", { type: "button", onclick: explain }, "Explain")], answer);
  let subject = null;
  const reset = () => {
    if (subject === name()) return;
    subject = name();
    box.hidden = !subject;
    patch(asked);
    patch(answer, empty("The master can say what stands in the way of more offers."));
  };
  scope.onChange(reset);
  reset();
  return box;
}

function reasons(found, withSubject = false) {
  const tone = ({ code }) => (NEVER_FITS.includes(code) ? "bad" : OF_QUOTA.includes(code) ? "warn" : "busy");
  const subject = (it) =>
    withSubject &&
    it.framework_name &&
    muted(` (${[it.framework_name, it.role, it.request].filter(Boolean).join(", ")})`);
  const entry = (it) =>
    h(
      "li",
      h(`span.badge.${it.deciding ? tone(it) : "plain"}`, it.deciding ? (TITLES[it.code] ?? words(it.code)) : "also"),
      h(it.deciding ? "div" : "div.muted", it.message, subject(it), it.deciding && advice(it)),
    );
  return h("ul.reasons", found.map(entry));
}

/** What to do about a cause, which may end in a command to type, and how long the wait has been and will be. */
export function advice({ remedy, outlook }) {
  const [text, command] = (remedy ?? "").split(/(?<=: )(offerd .*)/);
  return [
    text && h("div.remedy", h("strong", "Remedy: "), text, command && h("code", command)),
    outlook && h("div.muted", outlook),
  ].filter(Boolean);
}
