// The settings on which replicas differ, and which replicas have each value.

import { h } from "../shared/dom.js";
import { card, code, column, table, twoLines } from "../shared/widgets.js";

export function driftCard({ drift_values, replicas }) {
  const rows = Object.entries(drift_values).flatMap(([setting, values]) => {
    const having = replicas.filter(({ id }) => id in values);
    const groups = Map.groupBy(having, ({ id }) => JSON.stringify(values[id]));
    return [...groups].map(([json, members]) => ({ id: setting + json, setting, value: JSON.parse(json), members }));
  });
  const shown = (value) => code(typeof value === "string" ? value : JSON.stringify(value));
  const columns = [
    column("Setting", (row) => code(row.setting)),
    column("Value", ({ value }) => (value === null ? h("span.quiet", "Not set") : shown(value))),
    column("Replicas", (row) => row.members.map(({ host, url, role }) => twoLines(url, `${host}, ${role}`))),
  ];
  return rows.length > 0 && card("Settings that differ between replicas", null, table(columns, rows));
}
