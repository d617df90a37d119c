// Keeps asking the master who the viewer is. No answer means an outage, in which the page looks for the next leader.

import { KEY, Outage, announce, ask, connection, setConnection } from "./api.js";
import { changed } from "./route.js";

const BEAT_MS = 1500;
const TIMEOUT_MS = 3000;

let timer, latest;
let isSearching = false;

export function startHeartbeat() {
  connection.addEventListener("doubt", () => latest || beat());
  document.addEventListener("visibilitychange", () => document.hidden || beat());
  addEventListener("storage", ({ key }) => key === KEY && beat()); // Another tab has signed in or out.
  beat();
}

/** Asks at once. Returns whether the master has answered as the leader. */
export async function beat() {
  clearTimeout(timer);
  const mine = (latest = {});
  const { body: viewer, error } = await ask("session", {}, { timeout: TIMEOUT_MS, signal: null }).catch((error) => ({
    error,
  }));
  if (mine !== latest) return !error;
  latest = null;
  timer = setTimeout(() => document.hidden || beat(), BEAT_MS);
  if (error) {
    setConnection({ outage: error instanceof Outage ? error.message : `The master cannot serve: ${reasonOf(error)}.` });
    findLeader(error.isStandby);
  } else {
    const hadOutage = connection.outage;
    setConnection({ outage: "", viewer, skew: viewer.time - Date.now() / 1000 });
    if (hadOutage && !connection.isPaused) announce("refresh");
  }
  return !error;
}

// A proxy in front of a dead master answers with a web page.
const reasonOf = ({ message, status }) => (message.includes("<") ? `status ${status}` : message.replace(/\.$/, ""));

/** Moves the page, with its view and the ticket for its session, to a master that leads or knows the leader. */
async function findLeader(isStandby) {
  if (isSearching) return;
  isSearching = true;
  const { standbys = [], ticket } = connection.viewer ?? {};
  const hosts = isStandby ? [...standbys, location.host] : standbys;
  const host = await Promise.any(hosts.map(reachesLeader)).catch(() => null);
  if (host && !(await beat())) {
    location.replace(`${location.protocol}//${host}/${changed({ ticket })}`);
    if (host === location.host) location.reload();
  } else {
    isSearching = false;
  }
}

/** Loads the icon through this host, which redirects to the leader. A master lets another origin read nothing else. */
function reachesLeader(host) {
  const image = new Image();
  image.src = `${location.protocol}//${host}/offerd/web/icon.svg?${Date.now()}`;
  const timer = setTimeout(() => (image.src = ""), TIMEOUT_MS);
  return new Promise((resolve, reject) =>
    Object.assign(image, { onload: () => resolve(host), onerror: reject }),
  ).finally(() => clearTimeout(timer));
}
