// A button that changes the cluster. It asks first, and only a viewer who has the right sees it.

import { Outage, announce, connection, get } from "./api.js";
import { h, patch } from "./dom.js";
import { quoted } from "./format.js";
import { notify, problem } from "./widgets.js";

const RIGHTS_MS = 10_000; // How long the master's word on a right is kept.

const rights = new Map();

export const forgetRights = () => rights.clear();

/**
 * `right` is the question for /offerd/may. `inputs()` makes fields, whose values go to `command` and `call`.
 * `command` gives the words of the same command for the shell. `call` makes the change, and says what it has done.
 */
export function action({ label, right, ...dialog }) {
  const key = JSON.stringify(right);
  const allowed = isAllowed(key, right);
  const state = { hidden: !allowed, "aria-busy": allowed === undefined && "true" };
  return h(
    "button",
    { type: "button", "data-key": label, "data-right": key, ...state, onclick: () => confirm({ label, ...dialog }) },
    label,
  );
}

/** Returns what is known of a right. If that is undefined, or old, it asks, and then shows or hides the buttons. */
function isAllowed(key, right) {
  if (!rights.has(key)) rights.set(key, { asked: -Infinity });
  const known = rights.get(key);
  if (performance.now() - known.asked > RIGHTS_MS) {
    known.asked = performance.now();
    get("may", right).then(
      ({ allowed }) => {
        known.allowed = allowed;
        for (const it of document.querySelectorAll("[data-right]")) {
          if (it.dataset.right === key) Object.assign(it, { hidden: !allowed, ariaBusy: null });
        }
      },
      () => (known.asked = -Infinity),
    );
  }
  return known.allowed;
}

function confirm({ label, question, detail, isHarmful, inputs, command, call }) {
  const [line, outcome] = [h("code"), h("div")];
  const go = h(`button.${isHarmful ? "harmful" : "primary"}`, label);
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Go back");
  const form = h(
    "form",
    h("h2", { id: "question" }, question),
    h("p", detail),
    inputs?.(),
    h("div.command", h("p.muted", "The same in a shell"), h("div", line, copyButton(line))),
    outcome,
    h("div.buttons", back, go),
  );
  const dialog = h("dialog", { "aria-labelledby": "question", onclose: () => dialog.remove() }, form);
  const values = () => Object.fromEntries(new FormData(form));
  form.oninput = () => patch(line, ["offerd", ...command(values())].map(quoted).join(" "));
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (go.ariaDisabled) return;
    go.ariaDisabled = "true";
    patch(outcome);
    try {
      if (connection.outage) throw new Error(`${connection.outage} Nothing was sent.`);
      notify(await call(values()));
      dialog.close();
    } catch (error) {
      if (error instanceof Outage) error.message += " The change may or may not have been made.";
      if (dialog.open) patch(outcome, problem(error));
      else notify(error.message);
    }
    go.ariaDisabled = null;
    announce("refresh");
  };
  form.oninput();
  document.body.append(dialog);
  dialog.showModal();
  (form.querySelector("input") ?? back).focus();
}

function copyButton(source) {
  const onclick = () => {
    getSelection().selectAllChildren(source);
    document.execCommand("copy"); // `navigator.clipboard` is missing on a page without TLS.
  };
  return h("button", { type: "button", "aria-label": "Copy the command", onclick }, "Copy");
}
