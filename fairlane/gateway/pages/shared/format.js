// Counts, sizes, times and the API's names, as people read them. Every time is in UTC, and says so.

export const DAY_MS = 86_400_000;
export const NONE = "–";

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 4 });
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const count = (number) => number?.toLocaleString("en") ?? NONE;
export const compact = (number) => COMPACT.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms} ms`);
export const percent = (share) => (share === null ? NONE : PERCENT.format(share));
export const hitRate = ({ cached_tokens, prompt_tokens }) =>
  prompt_tokens ? `${Math.round((100 * cached_tokens) / prompt_tokens)}%` : NONE;

export function bytes(number) {
  if (number === null || number === undefined) return NONE;
  const power = Math.min(SIZE_UNITS.length - 1, Math.floor(Math.log2(number || 1) / 10));
  return `${count(Number((number / 1024 ** power).toFixed(1)))} ${SIZE_UNITS[power]}`;
}

// "deadline_exceeded" becomes "Deadline exceeded".
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

// `at` is Unix seconds, or an ISO time.
export function time(at, { seconds = false } = {}) {
  if (!at) return NONE;
  const iso = new Date(typeof at === "number" ? 1000 * at : at).toISOString();
  return `${iso.slice(0, 10)} ${iso.slice(11, seconds ? 19 : 16)} UTC`;
}

export const isoDay = (ms) => new Date(ms).toISOString().slice(0, 10);

// The month, as 2026-01, that is `offset` months after that of an ISO date.
export function isoMonth(offset, date = isoDay(Date.now())) {
  const [year, month] = date.split("-").map(Number);
  return isoDay(Date.UTC(year, month - 1 + offset)).slice(0, 7);
}

export const monthName = (month) =>
  new Date(month).toLocaleString("en", { month: "long", year: "numeric", timeZone: "UTC" });

// A report's period, whose times are already in its own time zone.
export function periodText({ from_inclusive, to_exclusive, time_zone }) {
  const local = (iso) => iso.slice(0, 16).replace("T", " ");
  const end = to_exclusive ? `up to, but not including, ${local(to_exclusive)}` : "until now";
  return `From ${from_inclusive ? local(from_inclusive) : "the start"} ${end} (${time_zone})`;
}
