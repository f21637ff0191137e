// The limits that a tenant, a plan or a key can have.

import { count } from "./format.js";
import { amount, orUnlimited, UNLIMITED, wholeNumber } from "./inputs.js";
import { exact, money } from "./money.js";
import { column, gauge, numberColumn, table, twoLines } from "./widgets.js";

const rate = orUnlimited(wholeNumber(1));
const quota = orUnlimited(wholeNumber(0));
const spend = orUnlimited(amount());

// `used` names the field of an account's present use that counts against the limit.
export const LIMITS = [
  { name: "spend_per_day", label: "Spend a day", kind: spend, used: "spend_today" },
  { name: "spend_per_month", label: "Spend a month", kind: spend, used: "spend_this_month" },
  { name: "tokens_per_day", label: "Tokens a day", kind: quota, used: "tokens_today" },
  { name: "tokens_per_month", label: "Tokens a month", kind: quota, used: "tokens_this_month" },
  { name: "requests_per_minute", label: "Requests a minute", kind: rate },
  { name: "tokens_per_minute", label: "Tokens a minute", kind: rate },
  { name: "max_concurrent", label: "Requests at once", kind: rate, used: "open" },
  { name: "max_prompt_tokens", label: "Tokens in a prompt", kind: rate },
];

export function limitText(limit) {
  if ((limit ?? UNLIMITED) === UNLIMITED) return "No limit";
  return typeof limit === "string" ? exact(limit) : count(limit);
}

export const limitsText = (limits) =>
  LIMITS.filter(({ name }) => (limits[name] ?? null) !== null).map(
    ({ name, label }) => `${label}: ${limitText(limits[name])}`,
  );

// From a record's or a refusal's name for a limit, which may have a prefix that says it is a key's.
export function limitLabel(title) {
  const label =
    LIMITS.find(({ name }) => title.endsWith(name))?.label ?? (title === "balance" ? "Prepaid balance" : title);
  return title.startsWith("key") ? `${label}, of the key` : label;
}

// `account` has limits and used, and for a tenant's own view also remaining.
export function limitsTable({ limits, used, remaining }) {
  const shown = (value) => (typeof value === "string" ? money(value) : count(value));
  const use = ({ name, label, used: field }) => {
    const share = Number(limits[name]) ? Math.min(1, used[field] / limits[name]) : 1;
    return field && twoLines(shown(used[field]), limits[name] !== null && gauge(label, share));
  };
  const columns = [
    column("Limit", (limit) => limit.label),
    numberColumn("Used", use),
    numberColumn("Allowed", (limit) => limitText(limits[limit.name])),
    remaining && numberColumn("Left for this key", (limit) => shown(remaining[limit.name])),
  ];
  const rows = LIMITS.filter(({ name }) => (limits[name] ?? remaining?.[name] ?? null) !== null);
  return table(columns, rows, { key: (limit) => limit.name, empty: "No limits are set." });
}
