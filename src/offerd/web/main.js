// The frame of the page, and the choice of the view inside it.

import { agent, agents } from "./agents.js";
import { Scope, connection, get, setConnection } from "./api.js";
import { h, patch } from "./dom.js";
import { framework, frameworks, offers } from "./frameworks.js";
import { overview } from "./overview.js";
import { roles } from "./roles.js";
import { here, href } from "./route.js";
import { task, tasks } from "./tasks.js";
import { waiting } from "./waiting.js";
import { empty, heading } from "./widgets.js";

const SECTIONS = [
  ["", "Overview", overview],
  ["roles", "Roles", roles],
  ["agents", "Agents", agents],
  ["frameworks", "Frameworks", frameworks],
  ["tasks", "Tasks", tasks],
  ["offers", "Offers", offers],
  ["waiting", "Waiting", waiting],
];
const VIEWS = [...SECTIONS, ["agent", "Agent", agent], ["framework", "Framework", framework], ["task", "Task", task]];
const NOWHERE = ["", "Not found", () => [heading("Not found"), empty("The dashboard has no such page.")]];

const element = (id) => document.getElementById(id);
let scope, opened;

function open() {
  const { view, fields } = here();
  const subject = JSON.stringify([view, fields.id, fields.id && fields.framework]);
  if (subject === opened) return;
  const [, title, draw] = VIEWS.find(([name]) => name === view) ?? NOWHERE;
  const tab = ([name, text]) =>
    h("a", { href: href(name), "aria-current": [view, `${view}s`].includes(name) && "page" }, text);
  scope?.close();
  scope = new Scope();
  document.title = `${[title, fields.id].filter(Boolean).join(" ")} · offerd`;
  patch(element("sections"), SECTIONS.map(tab));
  element("view").replaceChildren(...[draw(scope, fields)].flat());
  if (opened) {
    element("view").focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  opened = subject;
}

function showConnection() {
  const { outage, isPaused } = connection;
  const [tone, text] = outage ? ["bad", "Reconnecting"] : isPaused ? ["plain", "Paused"] : ["good", "Live"];
  patch(element("live"), h(`i.dot.${tone}`), text);
  patch(element("outage"), outage && `${outage} What you see may be out of date. Trying again…`);
  document.body.classList.toggle("stale", Boolean(outage));
}

function showTheme() {
  const theme =
    localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  const other = theme === "dark" ? "light" : "dark";
  document.documentElement.style.colorScheme = theme;
  patch(element("theme"), other === "dark" ? "Dark" : "Light");
  element("theme").title = `Change to the ${other} theme`;
  element("theme").onclick = () => {
    localStorage.setItem("theme", other);
    showTheme();
  };
}

addEventListener("hashchange", open);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});
connection.addEventListener("change", showConnection);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showTheme);
element("live").onclick = () => setConnection({ isPaused: !connection.isPaused });
element("skip").onclick = () => element("view").focus();
showTheme();
showConnection();
open();
new Scope().watch({
  load: () => get("overview"),
  show: ({ cluster, hostname }) => patch(element("cluster"), cluster || hostname),
  fail: () => {}, // The open view already shows the error.
  seconds: Infinity,
});
