// What a viewer can do from the page. Each function takes a record, and returns a button if there is something to do.

import { action } from "./action.js";
import { connection, get, post } from "./api.js";
import { h } from "./dom.js";
import { counted, isSize, own, resourceNames, resourceTitle } from "./format.js";
import { href } from "./route.js";
import { checkbox, field } from "./widgets.js";

const [STOP_WORK, START_WORK] = [{ do: "stop-work" }, { do: "start-work" }];
const ENDED_TASK = /FINISHED|FAILED|KILLED|ERROR|LOST|DROPPED|GONE|UNREACHABLE/;

/** The words of a command. A name that looks like an option goes after `--`. */
function commandOf(verb, names, options = []) {
  const given = options.filter(Boolean);
  return String(names[0]).startsWith("-") ? [verb, ...given, "--", ...names] : [verb, ...names, ...given];
}

const callJobs = (verb, json) => post(`jobs/${verb}`, { json: { ...json, account: connection.viewer.account ?? "" } });
const callOperator = (type, fields) => post("/api/v1", { json: { type, [type.toLowerCase()]: fields }, read: "text" });

function openJob({ id }) {
  location.assign(href("job", { id }));
  return `Job ${id} is queued.`;
}

export function cancelJob({ id, name, state, may_control }) {
  if (!may_control || !["waiting", "running"].includes(state)) return null;
  return action({
    label: "Cancel job",
    right: STOP_WORK,
    question: `Cancel job ${id}, ${name}?`,
    detail: "Its running tasks are killed, and no more start. Jobs that come after it are skipped.",
    isHarmful: true,
    command: () => commandOf("cancel", [id]),
    call: () => callJobs("cancel", { name: id }).then(() => `Job ${id} is cancelled.`),
  });
}

export function resubmitFailed({ id, name, count, succeeded, ended, may_resubmit }) {
  if (!may_resubmit || !ended || succeeded >= count) return null;
  const token = crypto.getRandomValues(new Uint32Array(4)).join("-"); // A second try then makes no second job.
  return action({
    label: "Resubmit failed",
    right: START_WORK,
    question: `Run the failed tasks of job ${id}, ${name}, again?`,
    detail: `A new job with the same settings runs the ${counted(count - succeeded, "task")} that did not succeed.`,
    command: () => commandOf("resubmit", [id], ["--failed"]),
    call: () => callJobs("resubmit", { name: id, only_failed: true, token }).then(openJob),
  });
}

export function scaleService({ name, count, state, settings, may_control }) {
  if (!may_control || state === "removing" || settings?.every_agent) return null;
  return action({
    label: "Scale",
    right: START_WORK,
    question: `Scale ${name}?`,
    detail: `It is set to ${counted(count, "instance")}. The next offerd apply sets the count to its file's again.`,
    inputs: () => field("Instances", { name: "count", type: "number", min: 0, value: count, required: true }),
    command: (given) => commandOf("scale", [name, Number(given.count)]),
    call: async (given) => {
      const service = await callJobs("scale", { name, count: Number(given.count) });
      return `${name} is set to ${counted(service.count, "instance")}.`;
    },
  });
}

export function rollBack({ name, version, state, may_control }) {
  if (!may_control || state === "removing" || version < 2) return null;
  return action({
    label: "Roll back",
    right: START_WORK,
    question: `Roll ${name} back from version ${version}?`,
    detail: "A rolling update replaces its instances with those of the previous healthy version.",
    isHarmful: true,
    command: () => commandOf("rollback", [name]),
    call: () => callJobs("rollback", { name }).then((it) => `${name} is going back to version ${it.version}.`),
  });
}

export function triggerSchedule({ name, may_control }) {
  if (!may_control) return null;
  return action({
    label: "Trigger",
    right: START_WORK,
    question: `Run ${name} now?`,
    detail: "The jobs that come after it follow, as always.",
    command: () => commandOf("trigger", [name]),
    call: () => callJobs("trigger", { name }).then(openJob),
  });
}

export function pauseSchedule({ name, paused, may_control }) {
  if (!may_control) return null;
  const [label, verb] = paused ? ["Resume", "resume"] : ["Pause", "pause"];
  return action({
    label,
    right: START_WORK,
    question: `${label} ${name}?`,
    detail: paused ? "Its runs start again when they are due." : "No more runs start. One that has begun goes on.",
    command: () => commandOf(verb, [name]),
    call: () => callJobs(verb, { name }).then(() => `${name} is ${verb}d.`),
  });
}

export function killTask({ id, name, state, framework_id: framework }) {
  if (ENDED_TASK.test(state)) return null;
  return action({
    label: "Kill task",
    right: { do: "kill", on: framework },
    question: `Kill the task ${name || id}?`,
    detail: "It gets SIGTERM, and SIGKILL after its grace period. Its framework is told, and may start another.",
    isHarmful: true,
    command: () => commandOf("kill", [id], ["--framework", framework]),
    call: async () => {
      await post("kill", { form: { frameworkId: framework, taskId: id }, read: "text" });
      return `${name || id} is being killed.`;
    },
  });
}

export function drainAgent({ id, hostname, state, tasks }) {
  if (!["active", "deactivated"].includes(state)) return null;
  return action({
    label: "Drain",
    right: { do: "drain" },
    question: `Drain ${hostname}?`,
    detail: `It has ${counted(tasks, "task")}. All are killed, after any notice that they ask for, and no more start.`,
    isHarmful: true,
    command: () => commandOf("drain", [id]),
    call: () => callOperator("DRAIN_AGENT", { agent_id: { value: id } }).then(() => `${hostname} is draining.`),
  });
}

export function reactivateAgent({ id, hostname, state }) {
  if (!["draining", "drained", "deactivated"].includes(state)) return null;
  const isDraining = state === "draining";
  return action({
    label: isDraining ? "Cancel drain" : "Reactivate",
    right: { do: isDraining ? "cancel-drain" : "reactivate" },
    question: `Put ${hostname} back in service?`,
    detail: `New tasks start there again.${isDraining ? " Those that are being killed still end." : ""}`,
    command: () => (isDraining ? commandOf("drain", [id], ["--cancel"]) : commandOf("reactivate", [id])),
    call: async () => {
      await callOperator("REACTIVATE_AGENT", { agent_id: { value: id }, cancel_drain: isDraining });
      return `${hostname} is back in service.`;
    },
  });
}

export function markGone({ id, hostname, state }) {
  if (!["unreachable", "disconnected", "drained"].includes(state)) return null;
  const name = hostname || id;
  return action({
    label: "Mark gone",
    right: { do: "mark-gone" },
    question: `Remove ${name} for good?`,
    detail: "Frameworks are told that its tasks are gone. If it still runs, it is shut down. This cannot be undone.",
    isHarmful: true,
    command: () => commandOf("mark-gone", [id]),
    call: () => callOperator("MARK_AGENT_GONE", { agent_id: { value: id } }).then(() => `${name} is gone.`),
  });
}

const KINDS = ["guarantee", "limit"];
const MEGABYTES = { "": 1, M: 1, G: 2 ** 10, T: 2 ** 20 };

/** An amount as the command line takes it. */
function typed(resource, value) {
  if (value === undefined || !isSize(resource)) return String(value ?? "");
  return value && value % MEGABYTES.G === 0 ? `${value / MEGABYTES.G}G` : `${value}M`;
}

export function changeQuota(role) {
  if (role.name === "*") return null;
  const resources = resourceNames({ cpus: 0, mem: 0, gpus: 0, disk: 0, ...role.guarantee, ...role.limit });
  const present = (kind, resource) => typed(resource, own(role[kind], resource));
  const input = (kind, resource) =>
    h("input", {
      name: `${kind} ${resource}`,
      "aria-label": `${resourceTitle(resource)} ${kind}`,
      value: present(kind, resource),
      placeholder: "none",
      pattern: `\\s*(\\d+(\\.\\d+)?${isSize(resource) ? "\\s*([MGTmgt][Bb]?)?" : ""})?\\s*`,
      title: isSize(resource) ? "A size, such as 512M or 16G" : "A number",
      autocomplete: "off",
    });
  /** Pairs of a resource and the text of its new amount, which is empty for none. */
  const edits = (given, kind) =>
    resources
      .map((resource) => [resource, given[`${kind} ${resource}`].replace(/\s|B/gi, "").toUpperCase()])
      .filter(([resource, text]) => text !== present(kind, resource));
  const option = (given, kind) => {
    const items = edits(given, kind).map(([resource, text]) => `${resource}:${text || "none"}`);
    return items.length ? [`--${kind}`, items.join(";")] : [];
  };
  const edited = (amounts, pairs) => {
    const values = new Map(Object.entries(amounts));
    for (const [resource, text] of pairs) {
      if (text) values.set(resource, parseFloat(text) * MEGABYTES[text.replace(/[\d.]/g, "")]);
      else values.delete(resource);
    }
    return Object.fromEntries([...values].map(([resource, value]) => [resource, { value }]));
  };
  return action({
    label: "Change quota",
    right: { do: "quota", on: role.name },
    question: `Change the quota of ${role.name}?`,
    detail:
      "A guarantee is held back for the role, and a limit is the most that it may hold. Write a size as 512M or 16G.",
    inputs: () => [
      h(
        "div.quota",
        ["", "Guarantee", "Limit"].map((title) => h("span.muted", title)),
        resources.map((resource) => [h("span", resourceTitle(resource)), KINDS.map((kind) => input(kind, resource))]),
      ),
      checkbox("Allow a guarantee beyond capacity, or a limit below present use", { name: "force" }),
    ],
    command: (given) =>
      commandOf("quota", [role.name], [...KINDS.flatMap((kind) => option(given, kind)), given.force && "--force"]),
    call: async (given) => {
      // The call replaces the whole quota, so what was not edited is read again, as `offerd quota` does.
      const [latest = { guarantee: {}, limit: {} }] = (await get("roles", { role: role.name, limit: 1 })).roles;
      const [guarantees, limits] = KINDS.map((kind) => edited(latest[kind], edits(given, kind)));
      const config = { role: role.name, guarantees, limits };
      await callOperator("UPDATE_QUOTA", { force: Boolean(given.force), quota_configs: [config] });
      return `The quota of ${role.name} is changed.`;
    },
  });
}
