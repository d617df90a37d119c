// What a task's agent knows of it: its use of resources, its logs and its files.

import { ask, url } from "./api.js";
import { h } from "./dom.js";
import { files } from "./files.js";
import { log } from "./log.js";
import { taskUse } from "./usage-task.js";
import { muted, problem } from "./widgets.js";

let agentLogin; // The agent's credentials stay in memory only, until the page is closed or loaded again.

/** `task` has the `id` and `framework`. With its `agent`, the files are found even if the master has forgotten it. */
export function sandbox(scope, task) {
  const signIn = h("form.login", { hidden: true });
  const source = {
    ask: (path, fields, read) => ask(path, { ...task, ...fields }, { form: agentLogin, read }),
    async sizeOf(path) {
      const { headers } = await this.ask("sandbox/read", { path, length: "0" }, "text");
      return Number(headers.get("Offerd-File-Size"));
    },
    download: (path) => download(url("sandbox/download", { ...task, path })),
    fail(error) {
      if (error.needsAgentLogin) signIn.hidden = false;
      return problem(error);
    },
  };
  const cards = [taskUse(scope, source), log(scope, source), files(scope, source)];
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
    for (const it of cards) it.refresh();
  };
  const [use, text, folder] = cards;
  return h("div", signIn, text, h("div.columns", use, folder));
}

/** Neither way can replace the page with an error. The form keeps the agent's credentials out of the address. */
function download(address) {
  if (!agentLogin) return h("a", { href: address, download: "" }).click();
  const fields = Object.entries(agentLogin).map(([name, value]) => h("input", { type: "hidden", name, value }));
  const form = h("form", { method: "post", action: address, target: "_blank", hidden: true }, fields);
  document.body.append(form);
  form.submit();
  form.remove();
}
