// The audit log: who changed what, newest first.

import { get } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { time } from "../shared/format.js";
import { pagedRegion } from "../shared/region.js";
import { code, column, heading, panel, table } from "../shared/widgets.js";
import { tenantLink } from "./links.js";

const PAGE_ROWS = 50;

const isObject = (value) => value?.constructor === Object;

function shown(value, name) {
  if (typeof value === "number" && name.endsWith("_at")) return time(value);
  if (Array.isArray(value))
    return value.map((each) => (typeof each === "string" ? each : JSON.stringify(each))).join(", ");
  return String(value ?? "none");
}

// A line for each value that is set or has changed, with nested names joined by dots.
function lines(value, name) {
  if (isObject(value) && Object.keys(value).join() === "from,to") return changeLines(value.from, value.to, name);
  if (isObject(value))
    return Object.entries(value).flatMap(([part, each]) => lines(each, name ? `${name}.${part}` : part));
  return value === null || value.length === 0 ? [] : [[name, shown(value, name)]];
}

function changeLines(from, to, name) {
  if (isObject(from) || isObject(to))
    return Object.keys({ ...from, ...to }).flatMap((part) => changeLines(from?.[part], to?.[part], `${name}.${part}`));
  const [before, after] = [from, to].map((value) => shown(value, name));
  return before === after ? [] : [[name, `${before} → ${after}`]];
}

const COLUMNS = [
  column("When", (entry) => time(entry.at, { seconds: true }), "unbroken"),
  column("Who", (entry) => entry.actor),
  column("Action", (entry) => code(entry.action), "unbroken"),
  column("Tenant", (entry) => entry.tenant && tenantLink(entry.tenant), "unbroken"),
  column("Details", (entry) =>
    h(
      "div.details",
      lines(entry.details, "").map(([name, value]) => h("span", h("span.quiet", `${name} `), value)),
    ),
  ),
];

export const auditPage = () => [
  heading("Audit log"),
  panel(
    pagedRegion(
      (after) => get("admin/audit", { order: "desc", limit: PAGE_ROWS, after }),
      (rows) => table(COLUMNS, rows, { key: (entry) => entry.cursor, empty: "There are no more entries." }),
    ),
  ),
];
