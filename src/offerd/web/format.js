// Numbers, sizes and times, as people read them.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const ROUGH = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const FIRST_RESOURCES = ["cpus", "mem", "gpus", "disk"];
const NOUNS = new Map([
  ["cpus", "CPU"],
  ["gpus", "GPU"],
]);
const TITLES = new Map([
  ["cpus", "CPUs"],
  ["mem", "Memory"],
  ["gpus", "GPUs"],
  ["disk", "Disk"],
]);

export const number = (value) => (value < 10 ? NUMBER : ROUGH).format(value);
export const percent = (part) => (part > 0 && part < 0.01 ? "<1%" : `${Math.round(part * 100)}%`);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const resourceTitle = (name) => TITLES.get(name) ?? name;
export const isSize = (name) => name === "mem" || name === "disk";

/** Agents choose the names of resources, and one may be called `constructor`. */
export const own = (amounts, name) => (Object.hasOwn(amounts, name) ? amounts[name] : undefined);

export function bytes(count) {
  const units = ["B", "KB", "MB", "GB", "TB", "PB"];
  const power = Math.min(Math.max(Math.floor(Math.log2(count || 1) / 10), 0), units.length - 1);
  return `${ROUGH.format(count / 1024 ** power)} ${units[power]}`;
}

export function amount(name, value = 0) {
  return isSize(name) && value ? bytes(value * 2 ** 20) : number(value);
}

export function resourceNames(amounts) {
  const rank = (name) => FIRST_RESOURCES.indexOf(name) + 1 || FIRST_RESOURCES.length + 1;
  return Object.keys(amounts).sort((one, other) => rank(one) - rank(other) || one.localeCompare(other));
}

export function amounts(resources) {
  const noun = (name) => (NOUNS.has(name) ? NOUNS.get(name) + (resources[name] === 1 ? "" : "s") : name);
  return (
    resourceNames(resources)
      .map((name) => `${amount(name, resources[name])} ${noun(name)}`)
      .join(" · ") || "–"
  );
}

export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min`;
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  return days ? `${number(days)} d${hours ? ` ${hours} h` : ""}` : `${hours} h${minutes ? ` ${minutes} min` : ""}`;
}

export function clock(seconds, withSeconds = true) {
  return new Date(seconds * 1000).toLocaleTimeString([], {
    hourCycle: "h23",
    timeStyle: withSeconds ? "medium" : "short",
  });
}

export function moment(seconds) {
  return new Date(seconds * 1000).toLocaleString([], { hourCycle: "h23", dateStyle: "medium", timeStyle: "medium" });
}

/** `TASK_GONE_BY_OPERATOR` becomes `gone by operator`. */
export function words(constant) {
  return constant
    .replace(/^(TASK|REASON|SOURCE)_/, "")
    .replaceAll("_", " ")
    .toLowerCase();
}

/** Quotes a word for the shell. A character that does not show is spelled out, so that the command is what it seems. */
export function quoted(value) {
  const word = String(value);
  if (/^[\w@%+:,./-][\w@%+=:,./-]*$/.test(word)) return word;
  if (!/\p{C}/u.test(word)) return `'${word.replaceAll("'", `'\\''`)}'`;
  const spelled = (it) => [...new TextEncoder().encode(it)].map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`);
  return `$'${word.replace(/[\p{C}'\\]/gu, (it) => spelled(it).join(""))}'`;
}
