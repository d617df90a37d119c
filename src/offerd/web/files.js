// The folders of a task's sandbox.

import { h, patch } from "./dom.js";
import { bytes } from "./format.js";
import { shownFile } from "./log.js";
import { changed, here } from "./route.js";
import { ago, card, isFiltered, list, muted, picked, searchBox, table } from "./widgets.js";

const SPECIAL_KINDS = { p: "pipe", s: "socket", b: "device", c: "device" };

const folder = () => here().fields.folder ?? "";
const pathOf = ({ name }) => (folder() ? `${folder()}/${name}` : name);
const toFolder = (path, text) => h("a.file", { href: changed({ folder: path, files: "", search: "" }) }, text);

export function files(scope, source) {
  const [trail, failure] = [h("nav.trail", { "aria-label": "Folder" }), h("div")];
  const download = async (name, path) => {
    patch(failure);
    try {
      await source.sizeOf(path); // The browser would not say why a download fails.
      source.download(path);
    } catch (error) {
      patch(failure, source.fail(Object.assign(error, { message: `Cannot download ${name}. ${error.message}` })));
      failure.scrollIntoView({ block: "nearest" });
    }
  };
  const save = (it) => {
    const path = pathOf(it);
    const onclick = () => download(it.name, path);
    return h("button.quiet", { type: "button", "aria-label": `Download ${it.name}`, onclick }, "Download");
  };
  const columns = [
    ["Name", entry, "wraps"],
    ["Size", (it) => it.mode[0] === "-" && bytes(it.size), "right"],
    ["Changed", (it) => ago(it.modified), "right.wide"],
    ["Save", (it) => "-l".includes(it.mode[0]) && save(it), "right"],
  ];
  const drawTrail = () => {
    const names = folder().split("/").filter(Boolean);
    patch(failure);
    patch(
      trail,
      toFolder("", "sandbox"),
      names.map((name, index) => [muted("/"), toFolder(names.slice(0, index + 1).join("/"), name)]),
    );
  };
  scope.onChange(drawTrail);
  drawTrail();
  const listing = list(scope, "files", {
    load: async (page) => (await source.ask("sandbox/browse", { ...page, ...picked("search"), path: folder() })).body,
    draw: (rows) => table("Files", columns, rows),
    fail: source.fail,
    key: "files",
    none: () => (isFiltered("search") ? "No file matches." : "This folder is empty."),
    seconds: 5,
  });
  const box = card("Files", [trail, searchBox(scope, "Search this folder")], failure, listing);
  return Object.assign(box, { refresh: listing.refresh });
}

function entry(it) {
  const [kind, path] = [it.mode[0], pathOf(it)];
  if (kind === "d") return toFolder(path, `${it.name}/`);
  if (kind in SPECIAL_KINDS) return [h("span.file", it.name), muted(` (${SPECIAL_KINDS[kind]})`)];
  return [
    h("a.file", { href: changed({ file: path }), "aria-current": path === shownFile() && "true" }, it.name),
    kind === "l" && muted(" (link)"),
  ];
}
