// The frame of the page, and the choice of the view inside it.

import { forgetRights } from "./action.js";
import { agent, agents } from "./agents.js";
import { Scope, announce, connection, setConnection, viewerName } from "./api.js";
import { h, patch } from "./dom.js";
import { clock, counted } from "./format.js";
import { framework, frameworks, offers } from "./frameworks.js";
import { beat, startHeartbeat } from "./heartbeat.js";
import { attempt } from "./job-attempts.js";
import { job, jobs } from "./jobs.js";
import { overview } from "./overview.js";
import { roles } from "./roles.js";
import { here, href } from "./route.js";
import { schedule, schedules } from "./schedules.js";
import { service, services } from "./services.js";
import { moveSession, signInForm, signOut } from "./sign-in.js";
import { task, tasks } from "./tasks.js";
import { usage } from "./usage.js";
import { waiting } from "./waiting.js";
import { empty, heading, notify } from "./widgets.js";

const SECTIONS = [
  ["", "Overview", overview],
  ["jobs", "Jobs", jobs],
  ["services", "Services", services],
  ["schedules", "Schedules", schedules],
  ["tasks", "Tasks", tasks],
  ["waiting", "Waiting", waiting],
  ["agents", "Agents", agents],
  ["frameworks", "Frameworks", frameworks],
  ["offers", "Offers", offers],
  ["roles", "Roles", roles],
  ["usage", "Usage", usage],
];
const VIEWS = [
  ...SECTIONS,
  ["agent", "Agent", agent],
  ["framework", "Framework", framework],
  ["task", "Task", task],
  ["job", "Job", job],
  ["attempt", "Attempt", attempt],
  ["service", "Service", service],
  ["schedule", "Schedule", schedule],
];
const NOWHERE = ["", "Not found", () => [heading("Not found"), empty("The dashboard has no such page.")]];

const element = (id) => document.getElementById(id);
let scope, opened;
let wantsSignIn = false; // For a viewer who may read without signing in.
let hadSession = false;
let chosenUser; // Whose work the last list was narrowed to. The tabs keep that choice.

/** Opens the view that the address names, or the sign-in in its place, unless it is open already. */
function open() {
  const { viewer } = connection;
  if (!viewer) return;
  const { view, fields } = here();
  if (viewer.has_session) wantsSignIn = false;
  const isSignIn = wantsSignIn || !viewer.may_read;
  if (view && !fields.id) chosenUser = fields.user;
  patch(element("sections"), !isSignIn && tabs(view === "attempt" ? (fields.service ? "service" : "job") : view));
  const subject = JSON.stringify(isSignIn || [view, fields.id, fields.id && fields.framework, viewer.principal]);
  if (subject === opened) return;
  const [, title, draw] = isSignIn ? ["", "Sign in", signIn] : (VIEWS.find(([name]) => name === view) ?? NOWHERE);
  scope?.close();
  scope = new Scope();
  forgetRights();
  document.querySelector("dialog")?.close();
  document.title = `${[title, !isSignIn && fields.id].filter(Boolean).join(" ")} · offerd`;
  element("sections").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  element("view").replaceChildren(...[draw(scope, fields)].flat());
  if (opened || isSignIn) (isSignIn ? element("view").querySelector("input") : element("view")).focus();
  scrollTo(0, 0);
  [opened, hadSession] = [subject, viewer.has_session];
  if (connection.isPaused) setConnection({ isPaused: false });
}

function tabs(kind) {
  return SECTIONS.map(([name, text]) => {
    const isCurrent = [kind, `${kind}s`].includes(name);
    return h("a", { href: href(name, { user: name && chosenUser }), "aria-current": isCurrent && "page" }, text);
  });
}

function signIn() {
  return signInForm({ hasEnded: hadSession, onCancel: connection.viewer.may_read && (() => askForSignIn(false)) });
}

function askForSignIn(isWanted) {
  wantsSignIn = isWanted;
  announce("change");
}

function showViewer() {
  const { cluster, has_session: hasSession, may_sign_in: maySignIn, may_read: mayRead } = connection.viewer ?? {};
  const button = (text, onclick) => h("button", { type: "button", onclick }, text);
  const leave = () => {
    hadSession = false;
    signOut().catch((error) => notify(`You are still signed in. ${error.message}`));
  };
  const title = connection.viewer?.principal ? "Who is signed in" : "Your account on the master's machine";
  patch(element("cluster"), cluster);
  patch(
    element("viewer"),
    mayRead && viewerName() && h("span.name", { title }, viewerName()),
    hasSession && button("Sign out", leave),
    !hasSession && maySignIn && mayRead && !wantsSignIn && button("Sign in", () => askForSignIn(true)),
  );
}

/** The tone and the word of the page's state, and the warning that goes with it. */
function stateOf({ outage, isPaused, viewer }) {
  if (outage) {
    const since = viewer && ` What you see is from ${clock(viewer.time)}.`;
    const next = viewer?.standbys?.length ? "Looking for the next leader…" : "Trying again…";
    return ["bad", "Reconnecting", [outage, since, " ", next]];
  }
  if (!viewer) return ["plain", "Connecting"];
  if (isPaused) return ["warn", "Paused", "Updates are paused, so what you see may be out of date."];
  if (!viewer.recovering) return ["good", "Live"];
  const missing = `${counted(viewer.recovering, "agent")} ${viewer.recovering === 1 ? "has" : "have"} yet to report`;
  const which = h("a", { href: href("agents", { state: "recovering" }) }, missing);
  return ["warn", "Recovering", ["The master has just started, and ", which, ". Tasks and totals are incomplete."]];
}

function showConnection() {
  const { outage, isPaused } = connection;
  const [tone, text, warning] = stateOf(connection);
  patch(element("live"), h(`i.dot.${tone}`), text);
  element("live").title = outage ? "Try again now" : isPaused ? "Resume the updates" : "Pause the updates";
  patch(element("warning"), warning && h(`p.${tone}`, warning));
  document.body.classList.toggle("stale", Boolean(outage));
}

function showTheme() {
  const theme =
    localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  const other = theme === "dark" ? "light" : "dark";
  document.documentElement.style.colorScheme = theme;
  element("theme").title = element("theme").ariaLabel = `Change to the ${other} theme`;
  element("theme").onclick = () => {
    localStorage.setItem("theme", other);
    showTheme();
  };
}

addEventListener("hashchange", open);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  search.focus();
});
for (const show of [showConnection, showViewer, open]) connection.addEventListener("change", show);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showTheme);
element("live").onclick = () => (connection.outage ? beat() : setConnection({ isPaused: !connection.isPaused }));
element("skip").onclick = () => element("view").focus();
showTheme();
showConnection();
await moveSession();
startHeartbeat();
