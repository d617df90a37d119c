// A task's files, and the end of one of them as it grows.

import { ask, url } from "./api.js";
import { h, patch } from "./dom.js";
import { bytes } from "./format.js";
import { changed, here } from "./route.js";
import { ago, card, list, muted, problem, table } from "./widgets.js";

const TAIL_BYTES = 64 << 10;
const MAX_SHOWN_BYTES = 2 << 20;
const MAX_GAP_BYTES = 256 << 10; // If a log has grown by more than this, the view skips to its end.
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

let agentLogin; // The agent's credentials stay in memory only, until the page is closed or loaded again.

export function sandbox(scope, task) {
  const signIn = h("form.login", { hidden: true });
  const fail = (error) => {
    if (error.needsAgentLogin) signIn.hidden = false;
    return problem(error);
  };
  const [files, log] = [browser(scope, task, fail), tail(scope, task, fail)];
  const field = (label, attributes) => h("label.choice", muted(label), h("input", { required: true, ...attributes }));
  signIn.append(
    h("strong", "Sign in to the agent"),
    field("Principal", { name: "agent_principal", autocomplete: "off" }),
    field("Secret", { name: "agent_secret", type: "password", autocomplete: "off" }),
    h("button", "Sign in"),
  );
  signIn.onsubmit = (event) => {
    event.preventDefault();
    agentLogin = Object.fromEntries(new FormData(signIn));
    signIn.hidden = true;
    files.refresh();
    log.refresh();
  };
  return h("div", signIn, h("div.columns.sandbox", files, log));
}

function browser(scope, task, fail) {
  const folder = () => here().fields.folder ?? "";
  const pathOf = ({ name }) => (folder() ? `${folder()}/${name}` : name);
  const isFolder = ({ mode }) => mode.startsWith("d");
  const toFolder = (path, text) => h("a.name", { href: changed({ folder: path, files: "" }), title: text }, text);
  const toFile = (it) =>
    h(
      "a.name",
      { href: changed({ file: pathOf(it) }), title: it.name, "aria-current": pathOf(it) === shownFile() && "true" },
      it.name,
    );
  const save = (it) =>
    h(
      "button.quiet",
      { type: "button", "aria-label": `Download ${it.name}`, onclick: () => download(task, pathOf(it)) },
      "Download",
    );
  const columns = [
    ["Name", (it) => (isFolder(it) ? toFolder(pathOf(it), `${it.name}/`) : toFile(it))],
    ["Size", (it) => !isFolder(it) && bytes(it.size), "right"],
    ["Changed", (it) => ago(it.modified), "right.wide"],
    ["Save", (it) => it.mode.startsWith("-") && save(it), "right"],
  ];
  const trail = h("nav.trail", { "aria-label": "Folder" });
  const drawTrail = () => {
    const names = folder().split("/").filter(Boolean);
    patch(
      trail,
      toFolder("", "sandbox"),
      names.map((name, index) => [muted("/"), toFolder(names.slice(0, index + 1).join("/"), name)]),
    );
  };
  scope.onChange(drawTrail);
  drawTrail();
  const load = async (page) =>
    (await ask("sandbox/browse", { ...task, ...page, path: folder() }, { form: agentLogin })).body;
  const draw = (rows) => table("Files", columns, rows);
  const listing = list(scope, "files", { load, draw, fail, key: "files", none: "This folder is empty.", seconds: 5 });
  return Object.assign(card("Files", trail, listing), { refresh: listing.refresh });
}

/** Downloads by a form and not a link, so that the agent's credentials stay out of the address. */
function download(task, path) {
  const fields = Object.entries(agentLogin ?? {}).map(([name, value]) => h("input", { type: "hidden", name, value }));
  const form = h("form", { method: "post", action: url("sandbox/download", { ...task, path }), hidden: true }, fields);
  document.body.append(form);
  form.submit();
  form.remove();
}

function shownFile() {
  return here().fields.file ?? "stdout";
}

/** What has been read of a file is its bytes from `start` on. This is the value before any read. */
const NOTHING = { path: null, start: 0, data: new Uint8Array() };

function tail(scope, task, fail) {
  const [text, notice, range, tabs] = [
    h("pre.log", { tabindex: 0, role: "region", "aria-label": "The file's text" }),
    h("div"),
    muted(),
    h("nav.tabs", { "aria-label": "Logs" }),
  ];
  const earlier = h("button", { type: "button", hidden: true }, "Show earlier");
  let [shown, wantedStart] = [NOTHING, null];

  const read = async (path, offset, length) => {
    const options = { form: agentLogin, read: "arrayBuffer" };
    const { body, headers } = await ask("sandbox/read", { ...task, path, offset, length: String(length) }, options);
    return { data: new Uint8Array(body), size: Number(headers.get("Offerd-File-Size")) };
  };
  const readRange = async (path, start, end) => {
    let data = new Uint8Array();
    for (let part; start + data.length < end && part?.length !== 0; data = joined(data, part)) {
      part = (await read(path, start + data.length, end - start - data.length)).data;
    }
    return data;
  };
  const load = async () => {
    const [path, before] = [shownFile(), shown];
    const end = before.start + before.data.length;
    const { size } = await read(path, 0, 0);
    if (path !== before.path || size < end || size > end + MAX_GAP_BYTES) {
      const start = Math.max(0, size - TAIL_BYTES);
      return { path, start, data: await readRange(path, start, size) };
    }
    const start = Math.min(wantedStart ?? Infinity, before.start);
    if (start === before.start && size === end) return before;
    const data = joined(await readRange(path, start, before.start), before.data, await readRange(path, end, size));
    const excess = Math.max(0, data.length - MAX_SHOWN_BYTES);
    return { path, start: start + excess, data: data.subarray(excess) };
  };
  const show = (file) => {
    const isBinary = file.data.includes(0);
    patch(
      notice,
      (isBinary || !file.data.length) &&
        h("p.empty", isBinary ? "This is not text. Download it to open it." : "This file is empty so far."),
    );
    text.hidden = isBinary || !file.data.length;
    earlier.hidden = isBinary || !file.start || file.data.length + TAIL_BYTES > MAX_SHOWN_BYTES;
    patch(
      range,
      file.start
        ? `The last ${bytes(file.data.length)} of ${bytes(file.start + file.data.length)}`
        : bytes(file.data.length),
    );
    if (file !== shown) {
      const below = file.path === shown.path ? text.scrollHeight - text.scrollTop - text.clientHeight : 0;
      const keepsBottom = below < 8 || file.start < shown.start;
      setText(text, decode(file));
      if (keepsBottom) text.scrollTop = text.scrollHeight - text.clientHeight - below;
    }
    [shown, wantedStart] = [file, null];
  };
  const refuse = (error) => {
    [shown, text.hidden, earlier.hidden] = [NOTHING, true, true];
    patch(range);
    patch(notice, fail(error));
  };
  const refresh = scope.watch({ load, show, fail: refuse, seconds: 1 });
  const drawTabs = () => {
    const tab = (path) =>
      h("a.name", { href: changed({ file: path }), "aria-current": path === shownFile() && "true" }, path);
    patch(tabs, [...new Set(["stdout", "stderr", shownFile()])].map(tab));
  };
  earlier.onclick = () => {
    wantedStart = Math.max(0, shown.start - TAIL_BYTES);
    refresh();
  };
  scope.onChange(drawTabs);
  scope.onChange(refresh);
  drawTabs();
  return Object.assign(card("Log", [range, earlier, tabs], notice, text), { refresh });
}

/** Returns the text without a partial first line, a partial last character, or a terminal's escape codes. */
function decode({ start, data }) {
  const whole = start ? data.subarray(data.indexOf(10) + 1) : data;
  return new TextDecoder().decode(whole.length ? whole : data, { stream: true }).replace(ESCAPES, "");
}

/** Appends where it can, since replacing the text would lose the reader's selection. */
function setText(element, text) {
  const node = element.firstChild;
  if (node && text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else element.replaceChildren(text);
}

function joined(...parts) {
  const whole = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
  parts.reduce((offset, part) => (whole.set(part, offset), offset + part.length), 0);
  return whole;
}
