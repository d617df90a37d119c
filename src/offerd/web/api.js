// Requests to the master: single ones, and polling for as long as a view is open.

import { queryOf } from "./route.js";

const TIMEOUT_MS = 40_000;
const LATE_MS = 3000;
const RETRY_MS = 2000;
const MAX_PAUSE_MS = 10_000; // One slow answer must not leave a view old for long while the page says that it is live.
const PAUSE_FACTOR = 10; // The pause is this many times the last response time, so a busy master is asked less.

/** The name under which the page keeps its session's key. The key opens nothing without the session's cookie. */
export const KEY = "page-key";

/** The master answered with an error status. */
class ErrorResponse extends Error {
  constructor(response, message) {
    super(message || `The master answered ${response.status}.`);
    this.status = response.status;
    this.needsAgentLogin = response.headers.has("Offerd-Agent-Login");
  }
}

/** The master cannot be reached, or sends its callers to another. */
export class Outage extends Error {
  constructor(isStandby) {
    super(isStandby ? "Another master leads now." : "The master does not answer.");
    this.isStandby = isStandby;
  }
}

/**
 * How the page stands with its master. `heartbeat.js` keeps it up to date, and `viewer` is its last answer.
 * It dispatches `change`, `refresh` to have every view load again, and `doubt` when a request suggests bad news.
 */
export const connection = Object.assign(new EventTarget(), { outage: "", isPaused: false, viewer: null, skew: 0 });

export const announce = (event) => connection.dispatchEvent(new Event(event));

export function setConnection(fields) {
  Object.assign(connection, fields);
  announce("change");
}

/** The master's time, in seconds. The browser's clock may be wrong. */
export const now = () => Date.now() / 1000 + connection.skew;

/** The viewer's principal or, without one, her Unix account, if the master knows either. */
export const viewerName = () => connection.viewer?.principal ?? connection.viewer?.account;

const pageKey = () => localStorage.getItem(KEY) ?? "";

// A relative URL would repeat a password that is in the page's address.
const address = (path, fields) => location.origin + (path.startsWith("/") ? path : `/offerd/${path}`) + queryOf(fields);

/** The address for a link or a download, which cannot send the session's key in a header. */
export const url = (path, fields = {}) => address(path, { ...fields, page_key: pageKey() || "none" });

let viewSignal; // The requests of a view end with it, since a browser has only a few connections to each host.

/**
 * Returns the headers, and the body as `read` gives it: "json", "text" or "arrayBuffer".
 * A `form` or `json` makes it a POST. A `path` without a leading slash is one under /offerd/.
 */
export async function ask(path, fields = {}, options = {}) {
  const { form, json, read = "json", timeout = TIMEOUT_MS, signal = viewSignal } = options;
  const sent = json ? JSON.stringify(json) : form && new URLSearchParams(form);
  let response, body;
  try {
    response = await fetch(address(path, fields), {
      method: sent ? "POST" : "GET",
      body: sent,
      headers: { "Offerd-Page-Key": pageKey(), ...(json && { "Content-Type": "application/json" }) },
      redirect: "manual",
      signal: AbortSignal.any([AbortSignal.timeout(timeout), signal].filter(Boolean)),
    });
    body = await (response.ok ? response[read]() : response.text());
  } catch {
    throw new Outage(false);
  }
  if (response.type === "opaqueredirect") throw new Outage(true);
  if (!response.ok) throw new ErrorResponse(response, body);
  return { body, headers: response.headers };
}

export async function get(path, fields) {
  return (await ask(path, fields)).body;
}

/** Asks for a change. It goes on when the view is closed. */
export async function post(path, options) {
  return (await ask(path, {}, { ...options, signal: null })).body;
}

/** The least pause, in milliseconds, after a request that was made at `started` and has just been answered. */
export const pauseAfter = (started) => Math.min(PAUSE_FACTOR * (performance.now() - started), MAX_PAUSE_MS);

/** Owns the polls, requests and listeners of the open view, which end when the view is closed. */
export class Scope {
  #watches = new Set();
  #closing = new AbortController();

  constructor() {
    const { signal } = this.#closing;
    const resume = () => document.hidden || connection.isPaused || this.#watches.forEach((it) => it.isDue && it.run());
    document.addEventListener("visibilitychange", resume, { signal });
    connection.addEventListener("change", resume, { signal });
    connection.addEventListener("refresh", () => this.#watches.forEach((it) => it.run()), { signal });
    viewSignal = signal;
  }

  get signal() {
    return this.#closing.signal;
  }

  /**
   * Runs `show(await load())` now and at every interval. Returns a function that runs it at once.
   * The element `box` is marked as late while its answer is overdue, and as busy while a new address has none.
   */
  watch({ load, show, fail, box, seconds = 2 }) {
    let timer, latest;
    const markLate = (isLate) => box?.toggleAttribute("data-late", isLate);
    const run = async () => {
      clearTimeout(timer);
      watch.isDue = false;
      const started = performance.now();
      const mine = (latest = {});
      timer = setTimeout(() => markLate(true), LATE_MS);
      const { value, error } = await load().then(
        (value) => ({ value }),
        (error) => ({ error }),
      );
      if (mine !== latest || this.signal.aborted) return;
      clearTimeout(timer);
      let rest = Math.max(seconds * 1000, pauseAfter(started));
      if (error instanceof Outage || error?.status >= 500) rest = RETRY_MS;
      if (error instanceof Outage || [401, 503].includes(error?.status)) announce("doubt");
      markLate(error instanceof Outage);
      if (!(error instanceof Outage)) {
        box?.removeAttribute("aria-busy");
        if (error) fail(error);
        else show(value);
      }
      if ([401, 403].includes(error?.status)) return; // Each try would add a refusal to the audit log.
      if (rest < Infinity) timer = setTimeout(tick, rest);
    };
    const tick = () => this.signal.aborted || (document.hidden || connection.isPaused ? (watch.isDue = true) : run());
    const watch = { run, isDue: false };
    this.#watches.add(watch);
    box?.setAttribute("aria-busy", "true");
    run();
    return () => {
      box?.setAttribute("aria-busy", "true");
      return run();
    };
  }

  /** Calls back when the fields of the address change while the view stays open. */
  onChange(callback) {
    addEventListener("hashchange", callback, { signal: this.signal });
  }

  close() {
    this.#closing.abort();
  }
}
