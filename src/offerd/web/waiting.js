// Requests that wait, and why a framework or a role gets no more.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { amounts, clock, counted, duration, number, words } from "./format.js";
import {
  card,
  chips,
  empty,
  filters,
  frameworkLink,
  heading,
  list,
  muted,
  panel,
  picked,
  problem,
  roleLink,
} from "./widgets.js";

const NEVER_FITS = ["no_agents", "no_match", "too_large", "too_many"];
const OF_QUOTA = ["limit", "guarantee"];
const NONE = "No request waits, and no framework only declines. A framework's own page says what it is offered.";

export function waiting(scope) {
  return [
    heading(
      "Waiting",
      muted("Requests that the master cannot answer yet, frameworks that only decline, and why."),
      filters(scope, "framework", "role"),
    ),
    card("", null, requestList(scope, { fields: () => picked("framework", "role"), size: 20 })),
  ];
}

function wishes(request) {
  const { missing, count } = request;
  const slots = missing < count ? `${number(missing)} of ${counted(count, "slot")}` : counted(count, "slot");
  const terms = [
    request.together && "all at once",
    request.time_limit && `at most ${duration(request.time_limit)}`,
    request.priority && `priority ${request.priority}`,
    request.preemptible && "preemptible",
    ...request.constraints,
  ];
  return h("div.request", muted(`${slots} of ${amounts(request.resources)}`), chips(terms.filter(Boolean)));
}

/** The waiting requests. A brief list has only the first page, and only the deciding reason of each request. */
export function requestList(scope, { fields, size, isBrief = false }) {
  const item = (request) => {
    const causes = request.reasons.filter((reason) => reason.code !== "waiting");
    return h(
      "li",
      h(
        "div.request",
        frameworkLink(request),
        request.name && h("span.name", request.name),
        muted("in ", roleLink(request.role)),
      ),
      request.resources && wishes(request),
      reasons(isBrief ? causes.slice(0, 1) : causes),
    );
  };
  const draw = (rows) => h("ul.requests", rows.map(item));
  if (!isBrief) return list(scope, "requests", { fields, size, key: "requests", none: NONE, draw, seconds: 3 });
  return panel(
    scope,
    () => get("requests", { limit: size }),
    (it) => (it.total ? draw(it.requests) : empty("No request waits.")),
    { seconds: 3 },
  );
}

/** Says why the framework or role `name()` gets no more. The master scans every agent, so this waits for a click. */
export function whyCard(scope, name) {
  const [answer, asked] = [h("div", { "aria-live": "polite" }), muted()];
  const explain = async () => {
    try {
      const { subjects } = await get("why", { name: name() });
      const found = subjects.filter((it) => it.id === name() || it.kind === "role").flatMap((it) => it.reasons);
      patch(answer, h("div.padded", reasons(found, true)));
      patch(asked, `As of ${clock(Date.now() / 1000)}`);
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
  const tone = ({ code }) => (NEVER_FITS.includes(code) ? "bad" : OF_QUOTA.includes(code) ? "warn" : "plain");
  const subject = (it) =>
    withSubject &&
    it.framework_name &&
    muted(` (${[it.framework_name, it.role, it.request].filter(Boolean).join(", ")})`);
  const advice = (it) => it.deciding && [it.outlook, it.remedy].filter(Boolean).map((text) => h("div", muted(text)));
  const item = (it) =>
    h("li", h(`span.badge.${tone(it)}`, words(it.code)), h("div", it.message, subject(it), advice(it)));
  return h("ul.reasons", found.map(item));
}
