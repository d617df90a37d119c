// Requests to the master: single ones, and polling for as long as a view is open.

import { queryOf } from "./route.js";

const TIMEOUT_MS = 40_000;
const RETRY_MS = 2000;
const MAX_PAUSE_MS = 30_000;
const PAUSE_FACTOR = 10; // The pause is this many times the last response time, so a busy master is asked less.

/** The master answered with an error status. */
class ErrorResponse extends Error {
  constructor(response, message) {
    super(message || `The master answered ${response.status}.`);
    this.status = response.status;
    this.needsAgentLogin = response.headers.has("Offerd-Agent-Login");
  }
}

/** The master cannot be reached, or does not lead. */
class Outage extends Error {}

/** The state of the connection to the master. It dispatches `change` when a field changes. */
export const connection = Object.assign(new EventTarget(), { outage: "", isPaused: false });

export function setConnection(fields) {
  if (Object.entries(fields).every(([name, value]) => connection[name] === value)) return;
  Object.assign(connection, fields).dispatchEvent(new Event("change"));
}

export function url(path, fields = {}) {
  return `${location.origin}/offerd/${path}${queryOf(fields)}`; // A relative URL would repeat a password.
}

/** Returns the headers, and the body as `read` gives it: "json" or "arrayBuffer". A `form` makes it a POST. */
export async function ask(path, fields, { form, read = "json" } = {}) {
  const post = form ? { method: "POST", body: new URLSearchParams(form) } : {};
  let response, body;
  try {
    response = await fetch(url(path, fields), {
      ...post,
      redirect: "manual",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    body = await (response.ok ? response[read]() : response.text());
  } catch {
    throw new Outage("The master does not answer.");
  }
  if (response.type === "opaqueredirect") {
    location.reload(); // This master has become a standby, and redirects the page to the leader.
    throw new Outage("Another master leads now.");
  }
  if (response.status === 503) throw new Outage(`${body}.`);
  setConnection({ outage: "" });
  if (!response.ok) throw new ErrorResponse(response, body);
  return { body, headers: response.headers };
}

export async function get(path, fields) {
  return (await ask(path, fields)).body;
}

/** Owns the polls and listeners of one view, which end when the view is closed. */
export class Scope {
  #watches = new Set();
  #closing = new AbortController();

  constructor() {
    const resume = () => document.hidden || connection.isPaused || this.#watches.forEach((it) => it.isDue && it.run());
    document.addEventListener("visibilitychange", resume, { signal: this.signal });
    connection.addEventListener("change", resume, { signal: this.signal });
  }

  get signal() {
    return this.#closing.signal;
  }

  /** Runs `show(await load())` now and at every interval. Returns a function that runs it at once. */
  watch({ load, show, fail, seconds = 2 }) {
    let timer, latest;
    const run = async () => {
      clearTimeout(timer);
      watch.isDue = false;
      const started = performance.now();
      const mine = (latest = {});
      const outcome = await load().then(
        (value) => ({ value }),
        (error) => ({ error }),
      );
      if (mine !== latest || this.signal.aborted) return;
      let rest = Math.max(seconds * 1000, Math.min(PAUSE_FACTOR * (performance.now() - started), MAX_PAUSE_MS));
      if (outcome.error instanceof Outage) {
        setConnection({ outage: outcome.error.message });
        rest = RETRY_MS;
      } else if (outcome.error) {
        fail(outcome.error);
        if ([401, 403].includes(outcome.error.status)) return; // Each try would ask for a password again.
      } else {
        show(outcome.value);
      }
      if (rest < Infinity) timer = setTimeout(tick, rest);
    };
    const tick = () => this.signal.aborted || (document.hidden || connection.isPaused ? (watch.isDue = true) : run());
    const watch = { run, isDue: false };
    this.#watches.add(watch);
    run();
    return run;
  }

  /** Calls back when the fields of the address change while the view stays open. */
  onChange(callback) {
    addEventListener("hashchange", callback, { signal: this.signal });
  }

  close() {
    this.#closing.abort();
  }
}
