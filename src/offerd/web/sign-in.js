// Signing in and out.

import { KEY, post } from "./api.js";
import { h, patch } from "./dom.js";
import { beat } from "./heartbeat.js";
import { changed, here } from "./route.js";
import { field, problem } from "./widgets.js";

async function begin(path, json) {
  localStorage.setItem(KEY, (await post(path, { json })).key);
}

/** Takes up the session that the page had at the master before this one, if it has brought a ticket. */
export async function moveSession() {
  const { ticket } = here().fields;
  if (!ticket) return;
  history.replaceState(null, "", changed({ ticket: "" }));
  await begin("session/move", { ticket }).catch(() => {}); // The form then asks, unless another tab has moved it.
}

export async function signOut() {
  await post("session/end", { json: {} });
  localStorage.removeItem(KEY);
  await beat();
}

/** `onCancel` is for a viewer who may also read without signing in. */
export function signInForm({ hasEnded, onCancel }) {
  const outcome = h("div");
  const exact = { required: true, autocapitalize: "none", spellcheck: "false" };
  const form = h(
    "form.card.sign-in",
    h("h1", "Sign in"),
    h("p.muted", hasEnded ? "Your session has ended. " : "", "Your principal and its secret are in your config.toml."),
    field("Principal", { name: "principal", autocomplete: "username", ...exact }),
    field("Secret", { name: "secret", type: "password", autocomplete: "current-password", ...exact }),
    outcome,
    h("button.primary", "Sign in"),
    onCancel && h("button", { type: "button", onclick: onCancel }, "Go on without signing in"),
  );
  form.onsubmit = async (event) => {
    event.preventDefault();
    const { principal, secret } = form.elements;
    patch(outcome);
    try {
      await begin("session/begin", { principal: principal.value.trim(), secret: secret.value });
      if ((await beat()) && form.isConnected) throw new Error("Signing in needs cookies. Allow them for this site.");
    } catch (error) {
      patch(outcome, problem(error));
      secret.select();
    }
  };
  return form;
}
