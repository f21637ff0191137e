// Cost and tokens over time, and broken down. It serves one tenant, or all of them together.

import { download, get } from "./api.js";
import { barChart } from "./charts.js";
import { h } from "./dom.js";
import { compact, count, DAY_MS, hitRate, isoDay, isoMonth, periodText, plural, words } from "./format.js";
import { currency, exact, money, toUnits } from "./money.js";
import { warn } from "./notices.js";
import { region } from "./region.js";
import { parameter, session } from "./session.js";
import {
  button,
  card,
  code,
  column,
  filter,
  moneyStat,
  note,
  numberColumn,
  stat,
  stats,
  table,
  toolbar,
  twoLines,
} from "./widgets.js";

const MAX_ROWS = 200;
const CACHE_KEY = "prompt_cache_key";
const CACHE_KEY_REFRESH_MS = 60_000; // that report reads single records
const UNNAMED = { user: "No user given", [CACHE_KEY]: "No key given" };
const TENANT_GROUPS = ["day", "month", "key", "user", CACHE_KEY, "model", "tier", "outcome"];
const PERIODS = [
  ["", "Last 30 days"],
  ["week", "Last 7 days"],
  ["month", "This month"],
  ["last-month", "Last month"],
  ["year", "Last 12 months"],
];

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;

// The address's period, as the report's query and the label of each bar. It is worked out anew for each refresh.
function period() {
  const daysAgo = (days) => isoDay(Date.now() - days * DAY_MS);
  const byDay = (from, to) => {
    const length = (Date.parse(to ?? daysAgo(-1)) - Date.parse(from)) / DAY_MS;
    return {
      query: { from, to },
      step: "day",
      labels: Array.from({ length }, (_, index) => isoDay(Date.parse(from) + index * DAY_MS)),
    };
  };
  switch (parameter("period")) {
    case "week":
      return byDay(daysAgo(6));
    case "month":
      return byDay(`${isoMonth(0)}-01`);
    case "last-month":
      return byDay(`${isoMonth(-1)}-01`, `${isoMonth(0)}-01`);
    case "year":
      return {
        query: { from: `${isoMonth(-11)}-01` },
        step: "month",
        labels: Array.from({ length: 12 }, (_, index) => isoMonth(index - 11)),
      };
    default:
      return byDay(daysAgo(29));
  }
}

export const periodFilter = (onChange) => filter("Period", "period", onChange, { choices: PERIODS });

// `noun` is what the reader calls the money: revenue, or spend.
export function usageCharts(path, noun, { withTotals = true } = {}) {
  async function load() {
    const { query, step, labels } = period();
    const report = await get(path, { ...query, group_by: step });
    const rows = new Map(report.data.map((row) => [row[step], row]));
    const allLabels = [...new Set([...labels, ...rows.keys()])].sort(); // the server's clock may be ahead of this one
    return {
      report,
      step,
      points: allLabels.map((label) => ({
        label,
        cost: null,
        prompt_tokens: 0,
        completion_tokens: 0,
        ...rows.get(label),
      })),
    };
  }
  const tick = (value) => currency.symbol + compact(value);
  return region(load, ({ report, step, points }) => [
    withTotals && totals(report, noun),
    h(
      "div.pair",
      barChart(
        `${noun} by ${step}`,
        points.map(({ label, cost }) => ({ label, value: Number(cost), text: exact(cost ?? "0") })),
        { tick },
      ),
      barChart(
        `Tokens by ${step}`,
        points.map((point) => ({ label: point.label, value: tokensOf(point), text: count(tokensOf(point)) })),
        { series: 1 },
      ),
    ),
  ]);
}

function totals(report, noun) {
  const cachedPercent = Math.round((100 * report.cached_tokens) / (report.prompt_tokens || 1));
  return stats(
    moneyStat(noun, report.cost ?? "0"),
    stat(
      "Requests",
      count(report.requests),
      report.unpriced_requests > 0 && `${count(report.unpriced_requests)} had no price`,
    ),
    stat("Prompt tokens", compact(report.prompt_tokens), `${cachedPercent}% cached`),
    stat("Output tokens", compact(report.completion_tokens)),
  );
}

function groupCell(group, row) {
  if (group === "key") return row.key ? twoLines(row.key_name ?? "Unnamed", code(row.key)) : "Corrections";
  return row[group] || h("span.quiet", UNNAMED[group] ?? "Corrections");
}

function breakdown({ group, report }) {
  const isByTime = group === "day" || group === "month";
  const rows = isByTime
    ? report.data.toReversed()
    : report.data.toSorted((a, b) => Number(toUnits(b.cost) - toUnits(a.cost)) || tokensOf(b) - tokensOf(a));
  const columns = [
    column(words(group) + (isByTime ? " (UTC)" : ""), (row) => groupCell(group, row)),
    numberColumn("Requests", (row) => count(row.requests)),
    numberColumn("Prompt tokens", (row) => count(row.prompt_tokens)),
    numberColumn("Of them cached", (row) => count(row.cached_tokens)),
    numberColumn("Hit rate", hitRate),
    numberColumn("Output tokens", (row) => count(row.completion_tokens)),
    numberColumn("Cost", (row) => money(row.cost)),
  ];
  return [
    table(columns, rows.slice(0, MAX_ROWS), { key: (row) => row[group], empty: "Nothing was used in this period." }),
    note(
      periodText(report.period),
      ".",
      group === CACHE_KEY &&
        rows.some((row) => row[group] === "(older)") &&
        " Only the newest requests are broken down by key; the rest are in the row (older).",
      rows.length > MAX_ROWS && ` The CSV has ${plural(rows.length - MAX_ROWS, "more row")}.`,
    ),
  ];
}

export function usageView(path, noun, groups = TENANT_GROUPS) {
  const query = () => ({ ...period().query, group_by: groups.find((group) => group === parameter("by")) ?? groups[0] });
  const charts = usageCharts(path, noun);
  const rows = region(
    async () => ({ group: query().group_by, report: await get(path, query()) }),
    breakdown,
    () => (query().group_by === CACHE_KEY ? CACHE_KEY_REFRESH_MS : session.refreshMs),
  );
  const save = () =>
    download(path, { ...query(), format: "csv" }, `usage-by-${query().group_by}.csv`).catch((failure) =>
      warn(failure.message),
    );
  return [
    toolbar(
      periodFilter(() => [charts, rows].forEach((each) => each.reload())),
      filter("Break down by", "by", rows.reload, { choices: groups.map((group) => [group, words(group)]) }),
    ),
    charts,
    card("Breakdown", button("Download CSV", save), rows),
  ];
}
